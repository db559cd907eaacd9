#pragma once

// Ops of your own. A rule that is written in Tensor ops, on saved inputs and results, can be differentiated
// again. Any other gives first derivatives, and throws when it is asked for more.

#include <backtape/autograd/tape.h>

namespace backtape {

/// A higher derivative was asked of a rule that does not have it.
class DerivativeError : public Error {
 public:
  using Error::Error;
};

namespace detail {

/// What is known of a user's op from its forward pass.
class UserOp {
 public:
  /// Gives each result a handle of its own, on elements that no input or other result has.
  UserOp(std::span<Tensor> results, std::span<const Tensor* const> inputs, bool rule_holds_data);

  /// Lets the rule's saved results be recognized, also where they were copied.
  void name_results(Entry& entry) const;

 private:
  friend class RuleAudit;

  pool::Vector<std::uint64_t> input_storages_;
  pool::Vector<std::pair<std::uint64_t, std::uint64_t>> result_places_;  // storage and layout
  std::uint64_t detached_before_ = 0;                                    // a later detach happened inside the op
  bool may_hold_slopes_ = false;  // outside code computed the value, and may have left slopes in the rule
};

/// Stands between a user's rule and the sweep. If backward is being recorded, it finds out whether the tape saw
/// all that the rule did, and otherwise makes its gradients throw when they are differentiated.
class RuleAudit final : public BackwardStep {
 public:
  RuleAudit(const UserOp& op, BackwardStep& step);

  const Tensor& grad(std::size_t result) override;
  bool needs(std::size_t input) const override { return step_.needs(input); }
  void give(std::size_t input, Tensor gradient) override;

  void note_read(const Tensor& x);
  void note_saved(const Tensor& x, std::uint64_t storage_id);
  void lose_inputs() { lost_inputs_ = true; }
  /// The rule has recorded an op of its own, which accounts for what it read.
  void forgive() { lost_inputs_ = lost_upstream_ = false; }

 private:
  const UserOp& op_;
  BackwardStep& step_;
  Entry& entry_ = *context.running_entry;
  bool is_recorded_ = is_grad_enabled();
  Override<RuleAudit*> listening_;
  pool::Vector<Tensor> upstream_;
  bool used_saved_ = false;
  bool lost_inputs_ = false;    // the gradient may depend on them in a way that the tape did not see
  bool lost_upstream_ = false;  // likewise
};

}  // namespace detail

/// Records an op with any number of results and inputs; `rule` takes a `BackwardStep&`. An undefined input, and
/// a result that is not float, have no gradient. `name` must outlive the results, as a string literal does.
template <std::invocable<BackwardStep&> Rule>
void record_many(const char* name, std::span<Tensor> results, std::span<const Tensor* const> inputs, Rule rule) {
  const detail::UserOp op(results, inputs, !std::is_trivially_destructible_v<Rule>);
  if (!detail::wants_entry(results, inputs)) return;
  op.name_results(detail::add_entry(name, results, inputs, [op, rule = std::move(rule)](BackwardStep& step) mutable {
    detail::RuleAudit audit(op, step);
    rule(static_cast<BackwardStep&>(audit));
  }));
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
  const std::array<const Tensor*, sizeof...(Rules)> inputs = {&partials.input...};
  record_many(name, {&result, 1}, inputs, detail::joined_rule(partials...));
  return result;
}

}  // namespace backtape
