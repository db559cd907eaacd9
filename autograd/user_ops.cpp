#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/user_ops.h>

#include <algorithm>
#include <set>

namespace backtape::detail {
namespace {

/// A tensor that has an edge's history, and no values to speak of.
Tensor standing_for(const Edge& edge) {
  Tensor handle = allocate({0}, kFloat32);
  handle.impl().edge = edge;
  handle.impl().requires_grad = static_cast<bool>(edge.entry);
  return handle;
}

/// The gradient, with a history that throws if a derivative by any of the `lost` tensors goes through it.
Tensor refusing(const char* name, const Tensor& gradient, const pool::Vector<Tensor>& lost) {
  pool::Vector<const Tensor*> inputs = {&gradient};
  for (const Tensor& one : lost) inputs.push_back(&one);
  Tensor result = copy_of(gradient);
  record_builtin_many(name, {&result, 1}, inputs, [name, count = inputs.size()](BackwardStep& step) {
    for (size_t i = 1; i < count; ++i) {
      if (!step.needs(i)) continue;
      throw DerivativeError(fmt::format(
          "the backward rule of {} cannot be differentiated again, since it uses values that have no history. Write it "
          "in Tensor ops, on inputs and results that it keeps with save()",
          name));
    }
    step.give(0, step.grad());
  });
  return result;
}

}  // namespace

UserOp::UserOp(std::span<Tensor> results, std::span<const Tensor* const> inputs, bool rule_holds_data)
    : may_hold_slopes_(rule_holds_data) {
  for (const Tensor* input : inputs) {
    if (!input->defined()) continue;
    input_storages_.push_back(input->impl().storage->id);
    detached_before_ = std::max(detached_before_, input->impl().detached_at);
  }
  std::set<std::uint64_t, std::less<>, pool::Allocator<std::uint64_t>> taken(input_storages_.begin(),
                                                                             input_storages_.end());
  for (Tensor& result : results) {
    const TensorImpl& impl = result.impl();
    may_hold_slopes_ &= !impl.requires_grad && impl.detached_at <= detached_before_;
    result_places_.emplace_back(impl.storage->id, layout_hash(impl.data, impl.strides));
    const bool is_shared = !taken.insert(impl.storage->id).second || impl.storage->original;
    result = is_shared ? copy_of(result) : result.detach();
  }
}

void UserOp::name_results(Entry& entry) const {
  for (size_t i = 0; Output & output : entry.outputs())
    std::tie(output.storage_id, output.layout) = result_places_[i++];
  if (context.audit != nullptr) context.audit->forgive();
}

RuleAudit::RuleAudit(const UserOp& op, BackwardStep& step)
    : op_(op),
      step_(step),
      listening_(context.audit, is_recorded_ ? this : nullptr),
      upstream_(entry_.outputs().size()) {}

const Tensor& RuleAudit::grad(size_t result) {
  const Tensor& given = step_.grad(result);
  Tensor& own = upstream_[result];
  if (own.defined()) return own;
  // The rule may change it in place, so it must be no other's.
  const GradModeGuard as_the_sweep(is_recorded_);
  own = given.is_sole_owner() && is_dense(given) && !given.requires_grad() ? given : given.clone();
  own.impl().detached_at = 0;
  return own;
}

void RuleAudit::give(size_t input, Tensor gradient) {
  const GradModeGuard as_the_sweep(is_recorded_);
  if (!is_recorded_ || !gradient.defined() || !needs(input)) return step_.give(input, std::move(gradient));

  const Override unaudited(context.audit, nullptr);
  const bool lost_upstream = lost_upstream_ || (!gradient.requires_grad() && any(gradient).item<bool>());
  const bool lost_inputs =
      lost_inputs_ || gradient.impl().detached_at > op_.detached_before_ || (op_.may_hold_slopes_ && !used_saved_);
  pool::Vector<Tensor> lost;
  if (lost_upstream || (lost_inputs && !gradient.requires_grad())) lost = upstream_;
  for (const Edge& edge : entry_.inputs()) {
    if (lost_inputs) lost.push_back(standing_for(edge));
  }
  step_.give(input, lost.empty() ? std::move(gradient) : refusing(entry_.name, gradient, lost));
}

void RuleAudit::note_read(const Tensor& x) {
  const TensorImpl& impl = x.impl();
  if (!is_floating(impl.dtype)) return;
  const auto is_x = [&](const Edge& edge) { return edge.entry.get() == impl.edge.entry.get(); };
  const bool is_upstream =
      std::ranges::any_of(upstream_, [&](const Tensor& one) { return one.defined() && is_x(one.impl().edge); });
  const bool is_saved = impl.edge.entry.get() == &entry_ || std::ranges::any_of(entry_.inputs(), is_x);
  lost_inputs_ |= impl.requires_grad ? !is_upstream : impl.detached_at > op_.detached_before_;
  lost_upstream_ |= impl.requires_grad && !is_saved;
}

void RuleAudit::note_saved(const Tensor& x, std::uint64_t storage_id) {
  used_saved_ |= x.requires_grad() || std::ranges::count(op_.input_storages_, storage_id) > 0;
}

void audit_read(const Tensor& x) { context.audit->note_read(x); }

}  // namespace backtape::detail
