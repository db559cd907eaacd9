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
  explicit Output(const TensorImpl& result) : shape(result.shape), dtype(result.dtype) {}

  Shape shape;
  DType dtype;
  std::unique_ptr<GradState> state;
};

/// One pooled block: this header, the input edges, the outputs, the saved tensors, then the primitive. A leaf's
/// has one output and nothing else.
class Entry : public Counted {
 public:
  /// Makes the entry and ties the results to it. The caller then constructs the primitive in its `room`.
  template <std::size_t kArity>
  static Entry& create(const Kind& kind, std::span<const Tensor* const, kArity> inputs, std::span<const Tensor> values,
                       std::size_t result_count, std::size_t primitive_bytes);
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
  void release_saved() {
    if (primitive != nullptr) std::exchange(primitive, nullptr)->~Primitive();
    for (; saved_count_ > 0; --saved_count_) saved().back().~Saved();
  }

  void prefetch_inputs() {
    for (const Edge& edge : inputs()) {
      const auto* const block = reinterpret_cast<const char*>(edge.entry.get());
      for (int64_t at = 0; block != nullptr && at < 192; at += 64) __builtin_prefetch(block + at);
    }
  }
  /// A long tape does not fit the nearer caches. The pool lays it out in order, and it is walked from its end.
  void prefetch_earlier() const { pool::prefetch_before(this, std::min<std::size_t>(block_bytes_, 512)); }

 private:
  /// There are few, and std::popcount is a call where the processor's instruction cannot be assumed.
  static std::size_t count_bits(unsigned bits) { return bits == 0 ? 0 : 1 + count_bits(bits & (bits - 1)); }
  std::span<Saved> saved() { return {reinterpret_cast<Saved*>(outputs().data() + output_count_), saved_count_}; }

  Reads reads_ = 0;
  std::uint16_t saved_count_ = 0;
  std::uint32_t input_count_ = 0;
  std::uint32_t output_count_ = 0;
  std::size_t block_bytes_ = 0;

 public:
  union {
    /// One entry that this one is or leads to, and by which gradients are likely to be asked: a leaf, or a stand-in for
    /// a function's argument. If they are, `grad` need not search the tape to know that this one matters.
    Entry* source;
    Entry* next_to_destroy;
  };
  const char* name = nullptr;
  Location where;
  std::uint64_t position = 0;
  Primitive* primitive = nullptr;  // null once released
};

template <std::size_t kArity>
[[gnu::always_inline]] inline Entry& Entry::create(const Kind& kind, std::span<const Tensor* const, kArity> inputs,
                                                   std::span<const Tensor> values, std::size_t result_count,
                                                   std::size_t primitive_bytes) {
  const auto is_needed = [&](std::size_t i) { return inputs[i]->defined() && inputs[i]->requires_grad(); };
  const auto first_bits = [](std::size_t count) { return (1U << std::min(count, kFirstValueBit)) - 1; };
  unsigned reads = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) reads |= is_needed(i) ? kind.reads[std::min<std::size_t>(i, 2)] : 0;
  reads &= first_bits(inputs.size()) | first_bits(values.size()) << kFirstValueBit;

  const std::size_t bytes = sizeof(Entry) + inputs.size() * sizeof(Edge) + result_count * sizeof(Output) +
                            count_bits(reads) * sizeof(Saved) + primitive_bytes;
  auto* const entry = new (pool::allocate(bytes)) Entry;
  Ref owner(entry);
  entry->source = entry;
  entry->name = kind.name;
  entry->where = context.op != nullptr ? context.op->where : Location();
  entry->block_bytes_ = bytes;
  entry->input_count_ = static_cast<std::uint32_t>(inputs.size());
  entry->output_count_ = static_cast<std::uint32_t>(result_count);
  auto* const edges = entry->inputs().data();
  auto* const outputs = entry->outputs().data();

  // An input may come from another thread, whose positions run ahead of this one's.
  std::uint64_t position = context.tape_position;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Edge* edge = new (edges + i) Edge(is_needed(i) ? inputs[i]->impl().edge : Edge());
    if (!edge->entry) continue;
    position = std::max(position, edge->entry->position);
    Entry* const source = edge->entry->source;
    if (entry->source == entry || source->position > entry->source->position) entry->source = source;
  }
  // Leaves stay at position 0, so that a sweep which fails has not touched any `grad` yet.
  if (!inputs.empty()) entry->position = context.tape_position = position + 1;
  for (std::size_t i = 0; i < result_count; ++i) new (outputs + i) Output(values[i].impl());

  // Results are saved before they are tied to the entry, which would otherwise own itself.
  entry->reads_ = static_cast<Reads>(reads);
  for (auto* room = static_cast<Saved*>(entry->room()); reads != 0; reads &= reads - 1, ++entry->saved_count_) {
    const std::size_t bit = std::countr_zero(reads);
    const Tensor& x = bit < kFirstValueBit ? *inputs[bit] : values[bit - kFirstValueBit];
    x.defined() ? new (room++) Saved(x) : new (room++) Saved();
  }
  for (std::uint32_t i = 0; i < result_count; ++i) {
    TensorImpl& result = values[i].impl();
    if (!is_floating(result.dtype)) continue;
    result.edge = {owner ? std::exchange(owner, {}) : Ref<Entry>::share(entry), i};
    result.requires_grad = true;
  }
  return *entry;
}

/// Visits each entry above a position that the roots lead to, users before their inputs. That leaves out the leaves.
void for_each_entry(std::span<const Edge> roots, std::uint64_t above, const auto& visit) {
  // From the highest position down an entry's repeats come together, so no set of them all is needed.
  pool::Vector<std::pair<std::uint64_t, Entry*>> heap;
  const auto add = [&](const Edge& edge) {
    if (!edge.entry || edge.entry->position <= above) return;
    heap.emplace_back(edge.entry->position, edge.entry.get());
    std::ranges::push_heap(heap);
  };
  std::ranges::for_each(roots, add);
  for (const Entry* last = nullptr; !heap.empty();) {
    std::ranges::pop_heap(heap);
    Entry* const entry = heap.back().second;
    heap.pop_back();
    if (entry == std::exchange(last, entry)) continue;
    entry->prefetch_earlier();
    std::ranges::for_each(entry->inputs(), add);
    visit(*entry);
  }
}

/// Every entry that the value depends on, inputs before their users.
std::vector<Entry*> entries_of(const Tensor& value);

/// Whether x's history is that of `other`, or goes through it.
bool depends_on(const Tensor& x, const Tensor& other);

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
[[gnu::always_inline]] inline void pass_on_detach(std::span<const Tensor> results, Inputs inputs) {
  std::uint64_t latest = 0;
  for (const Tensor* x : inputs) latest = std::max(latest, x->defined() ? x->impl().detached_at : 0);
  for (const Tensor& result : results) {
    // NOLINTNEXTLINE(readability-use-std-min-max): a constant's result may be an input that other threads read
    if (latest > result.impl().detached_at) result.impl().detached_at = latest;
  }
}

/// Whether an op on these tensors must be recorded.
[[gnu::always_inline]] inline bool wants_entry(std::span<const Tensor> results, Inputs inputs) {
  if (!is_grad_enabled()) return false;
  pass_on_detach(results, inputs);
  bool wanted = false;
  for (const Tensor* x : inputs) wanted |= needs_gradient(*x);
  return wanted && any_floats(results);
}

}  // namespace backtape::detail
