#pragma once

// Ops of your own. A rule that is written in Tensor ops, on saved inputs and results, can be differentiated
// again, and serves forward mode too. Any other gives gradients, and throws when it is asked for more.

#include <backtape/autograd/saved.h>
#include <backtape/autograd/tensor_function.h>

#include <array>
#include <optional>

namespace backtape {

/// A derivative was asked of a rule that does not have it.
class DerivativeError : public Error {
 public:
  using Error::Error;
};

/// An op whose `forward` may read raw memory: it sees plain tensors, with nothing recorded. `backward` gives a
/// gradient for each input. `name` must outlive the op and its results, as a string literal does.
TensorFunction custom_op(
    const char* name, TensorFunction forward,
    std::function<Tensors(const Tensor& grad, const Tensors& inputs, const Tensor& result)> backward,
    Location where = Location::current());
/// The same for one input.
TensorFunction custom_op(const char* name, TensorFunction forward,
                         std::function<Tensor(const Tensor& grad, const Tensor& input, const Tensor& result)> backward,
                         Location where = Location::current());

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

/// A rule of any type.
struct UserRule {
  std::shared_ptr<void> closure;
  void (*run)(void* closure, BackwardStep& step);
  bool holds_data;
};

void record_user_op(const char* name, std::span<Tensor> results, std::span<const Tensor* const> inputs, UserRule rule);

/// A partial's rule, kept (with what it saved) only if it can be asked for.
template <class Rule>
std::optional<Rule> rule_if_needed(Partial<Rule>& partial) {
  if (!partial.input.defined() || !(partial.input.requires_grad() || is_transforming())) return std::nullopt;
  return std::move(partial.rule);
}

}  // namespace detail

/// Records an op with any number of finished results and inputs; `rule` takes a `BackwardStep&`. An undefined input,
/// and a result that is not float, have no gradient. `name` must outlive the results.
template <std::invocable<BackwardStep&> Rule>
void record_many(const char* name, std::span<Tensor> results, std::span<const Tensor* const> inputs, Rule rule) {
  detail::record_user_op(name, results, inputs,
                         {std::allocate_shared<Rule>(pool::Allocator<Rule>(), std::move(rule)),
                          [](void* closure, BackwardStep& step) { (*static_cast<Rule*>(closure))(step); },
                          !std::is_trivially_destructible_v<Rule>});
}

/// Records an op with one result, and one rule for all its inputs.
template <std::invocable<BackwardStep&> Rule>
Tensor record(const char* name, Tensor result, std::initializer_list<const Tensor*> inputs, Rule rule) {
  record_many(name, {&result, 1}, {inputs.begin(), inputs.size()}, std::move(rule));
  return result;
}

/// Records an op with one result, and a rule for each input: `record("mul", a_times_b, wrt(a, ...), wrt(b, ...))`.
template <class... Rules>
Tensor record(const char* name, Tensor result, Partial<Rules>... partials) {
  return record(name, std::move(result), {&partials.input...},
                [... rules = detail::rule_if_needed(partials)](BackwardStep& step) {
                  std::size_t input = 0;
                  ((rules && step.needs(input) ? step.give(input, (*rules)(step.grad())) : void(), ++input), ...);
                });
}

}  // namespace backtape
