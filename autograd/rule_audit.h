#pragma once

// A user's rule may compute behind the tape's back. Its gradients are right, but their derivatives would not be.

#include <backtape/autograd/primitive.h>

namespace backtape::detail {

/// Which elements a tensor shows. It recognizes a result that a rule saved before the op was recorded.
struct Footprint {
  std::uint64_t storage_id;
  const std::byte* first;
  Shape shape;
  Shape strides;

  bool operator==(const Footprint&) const = default;
};

/// What is known of a user's op from its forward pass.
struct UserCall {
  const char* name = nullptr;
  UserRule rule{};
  pool::Vector<std::uint64_t> input_storages{};
  pool::Vector<Footprint> results{};
  std::uint64_t detached_before = 0;  // a later detach happened inside the op
  bool may_hold_slopes = false;       // outside code computed the value, and may have left slopes in the rule
};

/// Passes the first input on. A derivative by any of the others throws, and names the op.
Tensor refusing_derivatives(const char* name, Inputs inputs);

/// Ties finished values, which follow the op's inputs, to the rule in a form that vmap and compile can keep.
Values apply_with_traced_rule(const UserCall& call, Inputs all);

/// Stands between a user's rule and the sweep. If the gradients may be differentiated, it finds out whether the rule
/// kept to ops on tracked tensors, and otherwise makes those derivatives throw.
class RuleAudit final : public BackwardStep {
 public:
  /// `wrappers` holds those of the call's inputs and results, if it ran under a transform.
  RuleAudit(const UserCall& call, std::span<const Ref<Wrapper>> wrappers, ReverseStep& step);

  const Tensor& grad(std::size_t result) override;
  bool needs(std::size_t input) const override { return step_.needs(input); }
  void give(std::size_t input, Tensor gradient) override;

  void note_read(const Tensor& x);
  /// Also gives a saved result the history and wrapper that it got after it was saved.
  void note_saved(const Tensor& x, const Footprint& footprint);
  /// The rule has recorded an op of its own, which accounts for what it read.
  void forgive() { lost_inputs_ = lost_upstream_ = false; }

 private:
  Tensor with_wrapper(Tensor x, std::size_t index) const;

  const UserCall& call_;
  std::span<const Ref<Wrapper>> wrappers_;
  ReverseStep& step_;
  const bool is_recorded_ = is_grad_enabled();
  const Transform* const paused_ = context.paused;
  const bool is_audited_ = !is_final();
  Override<RuleAudit*> listening_{context.audit, is_audited_ ? this : nullptr};
  pool::Vector<Tensor> upstream_;
  pool::Vector<std::uint64_t> saved_storages_;  // of the inputs and results, where the rule has seen them
  bool used_saved_ = false;
  bool lost_inputs_ = false;    // the gradient may depend on them in a way that no op saw
  bool lost_upstream_ = false;  // likewise
};

}  // namespace backtape::detail
