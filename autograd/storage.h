#pragma once

// Making tensors, and reaching their memory. Nothing here is recorded or transformed.

#include <backtape/autograd/tensor.h>

namespace backtape::detail {

/// Unique, and above all that this thread has had before.
std::uint64_t next_storage_id();

/// A tensor with unset elements.
Tensor allocate(const Shape& shape, const Shape& strides, DType type);
Tensor allocate(const Shape& shape, DType type);
/// The same, in the layout of a gapless tensor.
Tensor allocate_as(const Tensor& model, DType type);

/// A tensor on memory that the caller owns.
Tensor borrow(void* data, const Shape& shape, const Shape& strides, DType type);

/// x's elements, or others of its storage that start `offset` from x's first, with no tie to x's history.
Tensor alias(const Tensor& x);
Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset = 0);

/// The tensor that x is a view of, or x itself.
inline Tensor base_of(const Tensor& x) { return x.impl().base ? Tensor(x.impl().base) : x; }

/// Makes an alias of x a view, so that changes in place reach the history of x's base.
inline void tie_to_base(const Tensor& view, const Tensor& x) {
  TensorImpl& source = x.impl();
  view.impl().base = source.base ? source.base : Ref<TensorImpl>::share(&source);
  view.impl().rewrites = source.rewrites;
}

Ref<StorageLifetime> lifetime_of(const Tensor& x);

/// Notes that `copy` is a view of x in PyTorch, so that a change to it is refused for as long as it could be missed.
inline void stand_in_for_view(const Tensor& copy, const Tensor& x) { copy.impl().storage->original = lifetime_of(x); }

/// Counts a change in place, so that backward refuses values that were saved before it.
inline void mark_changed(const Tensor& x) { x.impl().storage->version.fetch_add(1, std::memory_order_relaxed); }
/// Throws if a change to x would miss the tensor that it is meant for.
void require_reaches_original(const Tensor& x);
/// Checks a user's change, and counts it.
void begin_change(const Tensor& x);

/// Whether no other handle, view or saved value can reach x's elements.
inline bool is_sole_owner(const Tensor& x) {
  const TensorImpl& impl = x.impl();
  if (impl.references.load(std::memory_order_acquire) > 1 || impl.storage->borrowed) return false;
  // A view of a tensor that is otherwise gone shares the storage with that base alone, and a wrapper with its value.
  if (impl.base && !impl.base.unique()) return false;
  if (impl.wrapper) return impl.wrapper.unique();
  return impl.storage->references.load(std::memory_order_acquire) == (impl.base ? 2 : 1);
}

inline bool share_storage(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() && a.impl().storage.get() == b.impl().storage.get();
}

inline bool is_dense(const Tensor& x) {
  if (x.is_contiguous()) return true;
  const bool is_transposed = x.dim() == 2 && x.strides()[0] == 1 && x.strides()[1] == x.shape()[0];  // as weights are
  return is_transposed || is_dense(x.shape(), x.strides());
}

/// The first element, whatever the layout.
template <class T = std::byte>
T* data(const Tensor& x) {
  return reinterpret_cast<T*>(x.impl().data);
}

}  // namespace backtape::detail
