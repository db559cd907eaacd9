#pragma once

// How an op puts its backward rule on the tape. A user's own op does it through user_ops.h.

#include <backtape/autograd/entry.h>
#include <backtape/autograd/saved.h>

#include <algorithm>
#include <array>
#include <new>
#include <optional>

namespace backtape {

/// What a rule with several inputs or results sees of the backward sweep.
class BackwardStep {
 public:
  /// The gradient of one of the op's results; zeros if it was not used.
  virtual const Tensor& grad(std::size_t result) = 0;
  const Tensor& grad() { return grad(0); }
  /// Whether this sweep wants the gradient of an input.
  virtual bool needs(std::size_t input) const = 0;
  /// Hands over an input's gradient. The sweep sums it down to the input's shape, and adds it up.
  virtual void give(std::size_t input, Tensor gradient) = 0;

 protected:
  ~BackwardStep() = default;
};

/// An input of an op, with the rule that turns the result's gradient into that input's.
template <class Rule>
struct Partial {
  const Tensor& input;
  Rule rule;
};

/// "With respect to": pairs an input with its rule, for `record`.
template <class Rule>
Partial<Rule> wrt(const Tensor& input, Rule rule) {
  return {input, std::move(rule)};
}

namespace detail {

template <class Rule>
inline constexpr RuleType kRuleType = {[](void* rule, BackwardStep& step) { (*static_cast<Rule*>(rule))(step); },
                                       [](void* rule) { static_cast<Rule*>(rule)->~Rule(); },
                                       []([[maybe_unused]] const void* rule, [[maybe_unused]] Region& box) {
                                         if constexpr (requires { &Rule::locate; }) {
                                           return static_cast<const Rule*>(rule)->locate(box);
                                         } else {
                                           return false;
                                         }
                                       }};

/// Readies results for a new entry: each gets a handle of its own, on elements that no input owns.
void make_recordable(std::span<Tensor> results, std::span<const Tensor* const> inputs);

/// Marks the results as computed from a part of a batch, if an input is.
void pass_on_partial(std::span<const Tensor> results, std::span<const Tensor* const> inputs);

/// Whether an op on these tensors must be recorded. It also shows the results to any observers, and notes where
/// their values came from.
inline bool wants_entry(std::span<const Tensor> results, std::span<const Tensor* const> inputs) {
  if (context.observer != nullptr && (context.op == nullptr || !context.op->backward)) [[unlikely]] {
    for (const Tensor& result : results) notify_produced(result);
  }
  if (context.shard != nullptr) [[unlikely]] {
    pass_on_partial(results, inputs);
  }
  if (!is_grad_enabled()) return false;
  bool wanted = false;
  std::uint64_t detached_at = 0;
  for (const Tensor* input : inputs) {
    if (!input->defined()) continue;
    wanted |= needs_gradient(*input);
    detached_at = std::max(detached_at, input->impl().detached_at);
  }
  bool has_floats = false;
  for (const Tensor& result : results) {
    has_floats |= is_floating(result.dtype());
    result.impl().detached_at = detached_at;
  }
  return wanted && has_floats;
}

template <class Rule>
Entry& add_entry(const char* name, std::span<Tensor> results, std::span<const Tensor* const> inputs, Rule rule) {
  static_assert(alignof(Rule) <= alignof(Entry), "capture over-aligned objects through a pointer");
  make_recordable(results, inputs);
  Entry& entry = Entry::create(name, results, inputs, sizeof(Rule));
  new (entry.rule()) Rule(std::move(rule));
  entry.rule_type = &kRuleType<Rule>;
  return entry;
}

/// A partial's rule, kept (with what it saved) only if its input needs a gradient.
template <class Rule>
std::optional<Rule> rule_if_needed(Partial<Rule>& partial) {
  if (!partial.input.defined() || !partial.input.requires_grad()) return std::nullopt;
  return std::move(partial.rule);
}

/// The rules of an op's inputs, as one.
template <class... Rules>
auto joined_rule(Partial<Rules>&... partials) {
  return [... rules = rule_if_needed(partials)](BackwardStep& step) {
    std::size_t input = 0;
    ((rules && step.needs(input) ? step.give(input, (*rules)(step.grad())) : void(), ++input), ...);
  };
}

// The forms of `record` for backtape's own ops, whose results and rules need no checks.

template <std::invocable<BackwardStep&> Rule>
void record_builtin_many(const char* name, std::span<Tensor> results, std::span<const Tensor* const> inputs,
                         Rule rule) {
  if (wants_entry(results, inputs)) add_entry(name, results, inputs, std::move(rule));
}

template <std::invocable<BackwardStep&> Rule>
Tensor record_builtin(const char* name, Tensor result, std::initializer_list<const Tensor*> inputs, Rule rule) {
  record_builtin_many(name, {&result, 1}, {inputs.begin(), inputs.size()}, std::move(rule));
  return result;
}

template <class... Rules>
Tensor record_builtin(const char* name, Tensor result, Partial<Rules>... partials) {
  const std::array<const Tensor*, sizeof...(Rules)> inputs = {&partials.input...};
  if (wants_entry({&result, 1}, inputs)) add_entry(name, {&result, 1}, inputs, joined_rule(partials...));
  return result;
}

}  // namespace detail
}  // namespace backtape
