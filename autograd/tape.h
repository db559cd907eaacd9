#pragma once

// How an op, built in or a user's own, puts its backward rule on the tape.

#include <backtape/autograd/entry.h>
#include <backtape/autograd/saved.h>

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
                                       [](void* rule) { static_cast<Rule*>(rule)->~Rule(); }};

/// Readies results for a new entry: each gets a handle of its own, on elements that no input owns.
void make_recordable(std::span<Tensor> results, std::span<const Tensor* const> inputs);

/// Whether an op on these tensors must be recorded. It also shows the results to any observers.
inline bool wants_entry(std::span<const Tensor> results, std::span<const Tensor* const> inputs) {
  if (context.observer != nullptr && (context.op == nullptr || !context.op->backward)) [[unlikely]] {
    for (const Tensor& result : results) notify_produced(result);
  }
  if (!is_grad_enabled()) return false;
  bool wanted = false;
  for (const Tensor* input : inputs) wanted |= needs_gradient(*input);
  return wanted && !results.empty() && is_floating(results[0].dtype());
}

template <class Rule>
void add_entry(const char* name, std::span<Tensor> results, std::span<const Tensor* const> inputs, Rule rule) {
  static_assert(alignof(Rule) <= alignof(Entry), "capture over-aligned objects through a pointer");
  make_recordable(results, inputs);
  Entry& entry = Entry::create(name, results, inputs, sizeof(Rule));
  new (entry.rule()) Rule(std::move(rule));
  entry.rule_type = &kRuleType<Rule>;
}

/// A partial's rule, kept (with what it saved) only if its input needs a gradient.
template <class Rule>
std::optional<Rule> rule_if_needed(Partial<Rule>& partial) {
  if (!partial.input.defined() || !partial.input.requires_grad()) return std::nullopt;
  return std::move(partial.rule);
}

}  // namespace detail

/// Records an op with any number of results and inputs; `rule` takes a `BackwardStep&`. An undefined
/// input needs no gradient. `name` must outlive the results, as a string literal does.
template <std::invocable<BackwardStep&> Rule>
void record_many(const char* name, std::span<Tensor> results, std::span<const Tensor* const> inputs, Rule rule) {
  if (detail::wants_entry(results, inputs)) detail::add_entry(name, results, inputs, std::move(rule));
}

/// Records an op with one result, and one rule for all its inputs.
template <std::invocable<BackwardStep&> Rule>
Tensor record(const char* name, Tensor result, std::initializer_list<const Tensor*> inputs, Rule rule) {
  record_many(name, {&result, 1}, {inputs.begin(), inputs.size()}, std::move(rule));
  return result;
}

/// Records an op with one result, and a rule for each input: `record("mul", a_times_b, wrt(a, ...), wrt(b,
/// ...))`. Rules that are written in Tensor ops on saved inputs and results can be differentiated again.
template <class... Rules>
Tensor record(const char* name, Tensor result, Partial<Rules>... partials) {
  const std::array<const Tensor*, sizeof...(Rules)> inputs = {&partials.input...};
  if (!detail::wants_entry({&result, 1}, inputs)) return result;
  detail::add_entry(name, {&result, 1}, inputs, [... rules = detail::rule_if_needed(partials)](BackwardStep& step) {
    std::size_t input = 0;
    ((rules && step.needs(input) ? step.give(input, (*rules)(step.grad())) : void(), ++input), ...);
  });
  return result;
}

}  // namespace backtape
