#pragma once

// The tape's entries. Each is owned by its results and by the entries that use those, and bears a
// position above its inputs', so a backward sweep takes them in descending order.

#include <backtape/autograd/tensor.h>

namespace backtape {

class BackwardStep;

namespace detail {

/// What users have attached to one output: its `grad` and its hooks.
struct Watch {
  bool keeps_grad = false;
  Tensor grad;
  std::vector<std::shared_ptr<Hook>> hooks;
  std::shared_ptr<void> owners;  // what nn knows of the modules and optimizers that hold a parameter
};

struct Output {
  explicit Output(const TensorImpl& result)
      : shape(result.shape), dtype(result.dtype), storage_id(result.storage->id) {}

  Shape shape;
  DType dtype;
  std::uint64_t storage_id;
  std::uint64_t layout = 0;  // a hash, where results may share a storage
  std::unique_ptr<Watch> watch;
};

struct Region;

/// How to call and destroy a backward rule whose type is erased.
struct RuleType {
  void (*run)(void* rule, BackwardStep& step);
  void (*destroy)(void* rule);
  /// For a view: finds where a box of its result lies in its input, or returns false if that is no box.
  bool (*locate)(const void* rule, Region& box);
};

/// One pooled block: this header, the input edges, the outputs, then the rule. A leaf's has no inputs.
class Entry : public Counted {
 public:
  /// Makes the entry and ties the results to it. The caller then constructs the rule.
  static Entry& create(const char* name, std::span<Tensor> results, std::span<const Tensor* const> inputs,
                       std::size_t rule_bytes);
  static void destroy(Entry* entry);

  bool is_leaf() const { return input_count_ == 0; }
  /// An input that needs no gradient has an empty edge.
  std::span<Edge> inputs() { return {reinterpret_cast<Edge*>(this + 1), input_count_}; }
  std::span<Output> outputs() { return {reinterpret_cast<Output*>(inputs().data() + input_count_), output_count_}; }
  void* rule() { return outputs().data() + output_count_; }
  /// A long tape does not fit the nearer caches.
  void prefetch_inputs() {
    for (const Edge& edge : inputs()) {
      for (int64_t at = 0; edge.entry && at < 256; at += 64)
        __builtin_prefetch(reinterpret_cast<char*>(edge.entry.get()) + at);
    }
  }
  /// Frees the rule and what it saved.
  void drop_rule();

  const char* name = nullptr;
  Location where;
  std::uint64_t position = 0;
  const RuleType* rule_type = nullptr;  // null once the rule is dropped

 private:
  std::uint32_t input_count_ = 0;
  std::uint32_t output_count_ = 0;
  std::size_t block_bytes_ = 0;
  Entry* next_doomed_ = nullptr;
};

/// Tells apart the views of one storage.
std::uint64_t layout_hash(const std::byte* first, const Shape& strides);

/// Throws if a recorded change to x's base has outdated x's history.
void check_history(const TensorImpl& x);

/// Whether backward must reach x.
inline bool needs_gradient(const Tensor& x) {
  if (!x.defined()) return false;
  if (x.impl().base) check_history(x.impl());
  return x.requires_grad();
}

}  // namespace detail
}  // namespace backtape
