#pragma once

// The data behind a Tensor.

#include <backtape/autograd/detail/ref.h>
#include <backtape/autograd/shape.h>

namespace backtape::detail {

/// Tells whether a storage still exists, without keeping its memory.
struct StorageLifetime : Counted {
  std::atomic<bool> has_ended{false};
};

/// A block of elements, shared by a tensor and its views.
struct Storage : Counted {
  std::atomic<std::uint32_t> version{0};  // counts the changes in place
  std::uint64_t id = 0;                   // unlike the address, never reused
  std::size_t block_bytes = 0;
  bool borrowed = false;         // the elements are the caller's, not in this block
  bool is_indexed_copy = false;  // a copy that indexing by a tensor made
  bool is_superseded = false;    // a write under a transform has moved its tensor elsewhere
  std::atomic<StorageLifetime*> lifetime{nullptr};
  Ref<StorageLifetime> original;  // set in a copy where PyTorch would have a view
};

/// One output of one tape entry.
struct Edge {
  Ref<Entry> entry;
  std::uint32_t output = 0;
};

struct TensorImpl : Counted {
  /// A single element.
  TensorImpl(DType type, Ref<Storage> memory, std::byte* first);
  TensorImpl(const Shape& sizes, const Shape& steps, DType type, Ref<Storage> memory, std::byte* first);
  /// The same elements in the same layout, with no history.
  TensorImpl(const TensorImpl& other);
  TensorImpl& operator=(const TensorImpl&) = delete;

  DType dtype;
  bool contiguous = true;
  bool requires_grad = false;
  bool sharded = false;  // computed from one process's shard of a batch
  /// How often this tensor's history was replaced by a change in place. A view holds the count of its
  /// base that its own history agrees with.
  std::uint32_t rewrites = 0;
  /// How many of the references are those of compiled functions, and how often a variable that held it has been
  /// assigned to while there were any.
  std::atomic<std::uint32_t> captures{0};
  std::atomic<std::uint32_t> reassignments{0};
  /// The latest `detach` that the values came through, counted from 1, or 0.
  std::uint64_t detached_at = 0;
  int64_t numel = 1;
  std::byte* data;
  Ref<Storage> storage;
  Edge edge;
  Ref<TensorImpl> base;  // for a view, the tensor that is not one
  Ref<Wrapper> wrapper;  // set inside a transform
  Shape shape;
  Shape strides;

  void set_history(const Edge& history) {
    edge = history;
    requires_grad = static_cast<bool>(history.entry);
  }
  /// Works out `numel` and `contiguous`.
  void measure() {
    for (int64_t axis = shape.size() - 1; axis >= 0; --axis) {
      contiguous &= shape[axis] == 1 || strides[axis] == numel;
      numel *= shape[axis];
    }
    contiguous |= numel == 0;
  }
};

}  // namespace backtape::detail
