#pragma once

// The tape's entries. Each is owned by its results and by the entries that use those, and bears a
// position above its inputs', so a backward sweep takes them in descending order.

#include <backtape/autograd/primitive.h>

#include <algorithm>
#include <bit>
#include <map>
#include <typeindex>

namespace backtape::detail {

/// What users have attached to one output.
struct GradState {
  bool keeps_grad = false;
  Tensor grad;
  std::vector<std::shared_ptr<Hook>> hooks;
  std::map<std::type_index, std::shared_ptr<void>> attachments;
};

struct Output {
  Shape shape;
  DType dtype;
  std::unique_ptr<GradState> state{};
};

/// One pooled block: this header, the input edges, the outputs, the saved tensors, then the primitive. A leaf's
/// has one output and nothing else.
class Entry : public Counted {
 public:
  /// Makes the entry and ties the results to it. The caller then constructs the primitive in its `room`.
  static Entry& create(const Kind& kind, Inputs inputs, std::span<const Tensor> values, std::size_t result_count,
                       std::size_t primitive_bytes);
  static void destroy(Entry* entry);

  bool is_leaf() const { return input_count_ == 0; }
  /// An input that needs no gradient has an empty edge.
  std::span<Edge> inputs() { return {reinterpret_cast<Edge*>(this + 1), input_count_}; }
  std::span<Output> outputs() { return {reinterpret_cast<Output*>(inputs().data() + input_count_), output_count_}; }
  void* room() { return saved().data() + saved_count_; }
  /// The tensor for one bit of Reads, or null if no rule reads it.
  const Saved* saved(std::size_t bit) {
    return bit < 16 && (reads_ >> bit & 1) != 0 ? &saved()[count_bits(reads_ & ((1U << bit) - 1))] : nullptr;
  }
  /// Frees the primitive and the saved tensors.
  void release_saved();

  /// A long tape does not fit the nearer caches.
  void prefetch_inputs() {
    for (const Edge& edge : inputs()) {
      for (int64_t at = 0; edge.entry && at < 256; at += 64)
        __builtin_prefetch(reinterpret_cast<char*>(edge.entry.get()) + at);
    }
  }

 private:
  /// There are few, and std::popcount is a call where the processor's instruction cannot be assumed.
  static std::size_t count_bits(unsigned bits) { return bits == 0 ? 0 : 1 + count_bits(bits & (bits - 1)); }
  std::span<Saved> saved() { return {reinterpret_cast<Saved*>(outputs().data() + output_count_), saved_count_}; }

  Reads reads_ = 0;
  std::uint16_t saved_count_ = 0;
  std::uint32_t input_count_ = 0;
  std::uint32_t output_count_ = 0;
  std::size_t block_bytes_ = 0;
  Entry* next_to_destroy_ = nullptr;

 public:
  const char* name = nullptr;
  Location where;
  std::uint64_t position = 0;
  Primitive* primitive = nullptr;  // null once released
};

/// Every entry that the value depends on, inputs before their users.
std::vector<Entry*> entries_of(const Tensor& value);

/// Gives `to` the same history.
void share_history(const Tensor& to, const Tensor& from);

/// Throws if x is a view, and a recorded change to its base has outdated its history.
inline void check_history(const TensorImpl& x) {
  require(!x.base || x.rewrites == x.base->rewrites,
          "this view of shape {} was taken before its base was changed in place, so its gradient would be "
          "wrong; take the view again after the change",
          x.shape);
}

/// Whether backward must reach x.
inline bool needs_gradient(const Tensor& x) { return x.defined() && (check_history(x.impl()), x.requires_grad()); }

inline bool any_floats(std::span<const Tensor> tensors) {
  return std::ranges::any_of(tensors, [](const Tensor& x) { return is_floating(x.dtype()); });
}

/// Shows an op's results to the observers, and notes whether they come from a shard of a batch.
void announce(std::span<const Tensor> results, Inputs inputs);

/// Notes the latest `detach` that the results came through.
inline void pass_on_detach(std::span<const Tensor> results, Inputs inputs) {
  std::uint64_t latest = 0;
  for (const Tensor* x : inputs) latest = std::max(latest, x->defined() ? x->impl().detached_at : 0);
  for (const Tensor& result : results) {
    if (latest > result.impl().detached_at) result.impl().detached_at = latest;
  }
}

/// Whether an op on these tensors must be recorded.
inline bool wants_entry(std::span<const Tensor> results, Inputs inputs) {
  if (!is_grad_enabled()) return false;
  pass_on_detach(results, inputs);
  bool wanted = false;
  for (const Tensor* x : inputs) wanted |= needs_gradient(*x);
  return wanted && any_floats(results);
}

}  // namespace backtape::detail
