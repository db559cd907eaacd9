#include <backtape/autograd/dispatch.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/reductions.h>
#include <backtape/autograd/rule_audit.h>

namespace backtape::detail {
namespace {

/// Passes its first input on. A derivative by any of the others throws.
struct Refusal {
  kinds::Elementwise kind;

  static Tensor run(Inputs inputs) { return copy_of(*inputs[0]); }
  Tensor partial(size_t input, const Tensor& g, const Call& call) const {
    if (input > 0) {
      throw DerivativeError(fmt::format(
          "the backward rule of {} cannot be differentiated again, as higher derivatives and jvp need, since it uses "
          "values that have no history. Write it in Tensor ops, on inputs and results that it keeps with save()",
          kind.name));
    }
    Values inputs = {g};
    for (size_t i = 1; i < call.input_count(); ++i) inputs.push_back(call.input(i));
    return dispatch(*this, Inputs(addresses_of(inputs)));
  }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
  static std::tuple<> attributes() { return {}; }
};

}  // namespace

Tensor refusing_derivatives(const char* name, Inputs inputs) { return dispatch(Refusal{name}, inputs); }

RuleAudit::RuleAudit(const UserCall& call, std::span<const Ref<Wrapper>> wrappers, ReverseStep& step)
    : call_(call), wrappers_(wrappers), step_(step), upstream_(step.result_count()) {}

Tensor RuleAudit::with_wrapper(Tensor x, size_t index) const {
  if (!wrappers_.empty()) x.impl().wrapper = wrappers_[index];
  return x;
}

const Tensor& RuleAudit::grad(size_t result) {
  const Tensor& given = step_.grad(result);
  Tensor& own = upstream_[result];
  if (own.defined()) return own;
  // The rule may change it in place, so it must be no other's.
  const Override recording(context.grad_enabled, is_recorded_);
  const Override unpaused(context.paused, paused_);
  own = !is_audited_ && is_sole_owner(given) && is_dense(given) ? given : given.clone();
  own.impl().detached_at = 0;
  return own;
}

void RuleAudit::give(size_t input, Tensor gradient) {
  const Override recording(context.grad_enabled, is_recorded_);
  const Override unpaused(context.paused, paused_);
  if (!is_audited_ || !gradient.defined() || !needs(input)) return step_.give(input, std::move(gradient));

  const Override unaudited(context.audit, nullptr);
  const bool lost_upstream =
      lost_upstream_ || (!is_tracked(gradient) && (is_hidden(gradient) || any(gradient).item<bool>()));
  const bool lost_inputs =
      lost_inputs_ || gradient.impl().detached_at > call_.detached_before || (call_.may_hold_slopes && !used_saved_);
  Values inputs = {gradient};
  if (lost_upstream || (lost_inputs && !is_tracked(gradient)))
    inputs.insert(inputs.end(), upstream_.begin(), upstream_.end());
  for (size_t i = 0; lost_inputs && i < step_.input_count(); ++i) inputs.push_back(with_wrapper(step_.input(i), i));
  step_.give(input, inputs.size() == 1 ? std::move(gradient) : refusing_derivatives(call_.name, addresses_of(inputs)));
}

void RuleAudit::note_read(const Tensor& x) {
  if (!is_floating(x.dtype())) return;
  if (!is_tracked(x)) {
    lost_inputs_ |= x.impl().detached_at > call_.detached_before;
    return;
  }
  const std::uint64_t storage = x.impl().storage->id;
  lost_inputs_ |= std::ranges::none_of(upstream_, [&](const Tensor& one) { return share_storage(one, x); });
  lost_upstream_ |=
      std::ranges::count(call_.input_storages, storage) + std::ranges::count(saved_storages_, storage) == 0;
}

void RuleAudit::note_saved(const Tensor& x, const Footprint& footprint) {
  lost_inputs_ |= is_grad_enabled() != is_recorded_ || context.paused != paused_;  // under a NoGradGuard of its own
  const size_t result = std::ranges::find(call_.results, footprint) - call_.results.begin();
  const bool is_result = result < call_.results.size() && is_floating(x.dtype());
  if (is_result && !x.requires_grad() && !has_tangent(x)) {
    const Tensor recorded = with_wrapper(step_.value(result), step_.input_count() + result);
    share_history(x, recorded);
    x.impl().wrapper = recorded.impl().wrapper;
    x.impl().detached_at = 0;
  }
  const bool is_own = is_result || std::ranges::count(call_.input_storages, footprint.storage_id) > 0;
  if (is_own) saved_storages_.push_back(x.impl().storage->id);
  used_saved_ |= is_own || is_tracked(x);
}

}  // namespace backtape::detail
