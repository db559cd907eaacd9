#pragma once

#include <backtape/autograd/detail/pool.h>
#include <backtape/autograd/tensor.h>

namespace backtape {

/// A tensor kept for a backward rule: one of the op's inputs, or its result.
class Saved {
 public:
  Saved() = default;
  explicit Saved(const Tensor& tensor);

  /// The tensor, with its history if backward is being recorded. Throws if it was changed in place.
  Tensor operator*() const;

  struct Arrow {
    Tensor tensor;
    const Tensor* operator->() const { return &tensor; }
  };
  Arrow operator->() const { return {**this}; }

 private:
  void pack();
  Tensor elements() const;

  // Not the caller's handle, which could come to own the entry that owns this, and is larger.
  detail::Ref<detail::Storage> storage_;
  std::byte* data_ = nullptr;
  pool::Vector<int64_t> layout_;                     // each axis's size and stride
  std::shared_ptr<std::function<Tensor()>> unpack_;  // in place of the storage, if a checkpoint keeps that
  detail::Edge history_;
  detail::Ref<detail::Wrapper> wrapper_;
  std::uint64_t storage_id_ = 0;
  std::uint64_t detached_at_ = 0;
  std::uint32_t version_ = 0;
  DType dtype_ = kFloat32;
  bool sharded_ = false;
};

/// Keeps a tensor for a backward rule. It costs nothing while no derivative can be asked for.
inline Saved save(const Tensor& tensor) {
  return (is_grad_enabled() || is_transforming()) && tensor.defined() ? Saved(tensor) : Saved();
}

/// Takes the elements of saved tensors into its care; `checkpoint` uses it to drop and recompute them.
class detail::SavedTensorHooks {
 public:
  virtual ~SavedTensorHooks() = default;
  /// Returns a function that gives the elements back.
  virtual std::function<Tensor()> pack(Saved elements) = 0;
};

}  // namespace backtape
