#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/region.h>

#include <algorithm>

namespace backtape {
namespace {

using detail::data;
using kernels::Binary;

void require_distinct_elements(const Tensor& x) {
  if (x.is_contiguous()) return;
  const Shape order = detail::memory_order(x.shape(), x.strides());
  int64_t covered = 1;
  for (int64_t i = x.dim() - 1; i >= 0; --i) {
    if (x.shape()[order[i]] == 1) continue;
    require(x.strides()[order[i]] >= covered,
            "several elements of the {} tensor share one place in memory, as after expand; clone it first", x.shape());
    covered += (x.shape()[order[i]] - 1) * x.strides()[order[i]];
  }
}

/// The values, copied if writing to `target` could change them before they are read.
Tensor safe_from(const Tensor& target, const Tensor& values) {
  const auto end_of = [](const Tensor& x) {
    return data(x) + detail::extent(x.shape(), x.strides()) * element_size(x.dtype());
  };
  const bool overlap = std::less<>()(data(target), end_of(values)) && std::less<>()(data(values), end_of(target));
  return overlap ? detail::copy_of(values) : values;
}

Tensor base_of(const Tensor& x) { return x.impl().base ? Tensor(x.impl().base) : x; }

bool must_record(const Tensor& target, const Tensor& values) {
  return is_grad_enabled() && is_floating(target.dtype()) &&
         (detail::needs_gradient(values) || base_of(target).requires_grad());
}

void take_history(const Tensor& target, const Tensor& carrier) {
  detail::TensorImpl& impl = target.impl();
  detail::Watch* const old = impl.edge.entry ? impl.edge.entry->outputs()[impl.edge.output].watch.get() : nullptr;
  const bool retains_grad = old != nullptr && std::exchange(old->keeps_grad, false);
  const Tensor retained = target.grad();
  impl.edge = carrier.impl().edge;
  impl.requires_grad = carrier.requires_grad();
  impl.partial |= carrier.impl().partial;
  if (retains_grad) target.retain_grad(), target.set_grad(retained);
}

void require_recordable(const Tensor& target) {
  const Tensor base = base_of(target);
  require(!base.impl().edge.entry || !base.is_leaf(),
          "cannot change a leaf that has gradients, or a view of one, while recording; use a NoGradGuard");
  require(target.requires_grad() || !base.requires_grad() || target.impl().rewrites != base.impl().rewrites,
          "cannot change a view that was taken under a NoGradGuard while recording");
  require_distinct_elements(base);
}

/// Gives the target, and its base if it is a view, a history in which `values` replace the old elements.
void rewrite_history(const Tensor& target, const Tensor& values) {
  const Tensor base = base_of(target);
  if (target.impl().base) {
    const detail::Region region{base.shape(), base.strides(), target.shape(), target.strides(),
                                (data(target) - data(base)) / element_size(target.dtype())};
    take_history(base, detail::record_builtin("copy_", base.detach(), {&base, &values}, [region](BackwardStep& step) {
                   if (step.needs(1)) step.give(1, read_region(step.grad(), region));
                   if (step.needs(0)) step.give(0, cleared(step.grad(), region));
                 }));
    take_history(target, detail::record_builtin("view", target.detach(), {&base}, detail::RegionRule{region}));
  } else {
    take_history(base, detail::record_builtin("copy_", base.detach(),
                                              wrt(base, [](const Tensor& grad) { return zeros_like(grad); }),
                                              wrt(values, detail::unchanged)));
  }
  target.impl().rewrites = ++base.impl().rewrites;
}

void write(const Tensor& target, const Tensor& values) {
  require_distinct_elements(target);
  const bool recorded = must_record(target, values);
  if (recorded) require_recordable(target);
  target.begin_change();
  detail::copy_into(target, safe_from(target, values));
  if (recorded) rewrite_history(target, values);
}

void require_view(const Tensor& temporary) {
  require(!temporary.is_sole_owner(),
          "the left side is a temporary copy, so the change would be lost. Indexing by a tensor copies: use "
          "masked_fill_, where, index_add or scatter_add");
}

/// `x.clone().fill_(1)` is of use, and `x[rows].fill_(1)` is a mistake.
const Tensor& unless_picked(const Tensor& temporary, const char* name, Location where) {
  if (temporary.impl().storage->picked) {
    const OpScope scope(name, where);
    require_view(temporary);
  }
  return temporary;  // NOLINT(bugprone-return-const-ref-from-parameter): it is used within the expression
}

void update(const char* name, Binary op, Tensor (*compute)(const Operand&, const Operand&), const Tensor& target,
            const Operand& operand) {
  const OpScope scope(name, operand.where);
  DType type = detail::result_type(target, operand);
  if (op == Binary::Div) type = detail::floating_for(type);
  require(is_floating(target.dtype()) || type == target.dtype() || (type == kInt64 && target.dtype() == kUInt8),
          "the result is {}, which the {} {} tensor cannot hold", type, target.dtype(), target.shape());
  const detail::Promoted value(operand, type);
  if (must_record(target, *value)) {
    // Products save their operands, which the write would spoil.
    const bool saves = op == Binary::Mul || op == Binary::Div;
    const bool shared = (*value).impl().storage.get() == target.impl().storage.get();
    return write(target, compute(saves ? target.clone() : target, saves && shared ? (*value).clone() : *value));
  }
  if (type != target.dtype() || type == kBool) return write(target, compute(target, *value));
  require_distinct_elements(target);
  target.begin_change();
  detail::map_into(target, {kernels::of(type).binary[op]}, target, safe_from(target, *value));
}

}  // namespace

Tensor Tensor::copy_(const Operand& values) const& {
  const OpScope scope("copy_", values.where);
  write(*this, values.tensor != nullptr ? *values.tensor : full({}, values.number, dtype()));
  return *this;
}

Tensor Tensor::fill_(Scalar value, Location where) const& { return copy_({value, where}); }
Tensor Tensor::zero_(Location where) const& { return fill_(0, where); }

Tensor Tensor::masked_fill_(const Tensor& mask, Scalar value, Location where) const& {
  const OpScope scope("masked_fill_", where);
  return copy_(masked_fill(*this, mask, value));
}

Tensor Tensor::copy_(const Operand& values) const&& {
  return unless_picked(*this, "copy_", values.where).copy_(values);
}
Tensor Tensor::fill_(Scalar value, Location where) const&& {
  return unless_picked(*this, "fill_", where).fill_(value, where);
}
Tensor Tensor::zero_(Location where) const&& { return unless_picked(*this, "zero_", where).zero_(where); }
Tensor Tensor::masked_fill_(const Tensor& mask, Scalar value, Location where) const&& {
  return unless_picked(*this, "masked_fill_", where).masked_fill_(mask, value, where);
}

void Tensor::operator=(const Operand& values) && {  // NOLINT(misc-unconventional-assign-operator)
  const OpScope scope("assignment", values.where);
  require_view(*this);
  copy_(values);
}

Tensor& operator+=(Tensor& target, const Operand& value) {
  return update("+=", Binary::Add, add, target, value), target;
}
Tensor& operator-=(Tensor& target, const Operand& value) {
  return update("-=", Binary::Sub, sub, target, value), target;
}
Tensor& operator*=(Tensor& target, const Operand& value) {
  return update("*=", Binary::Mul, mul, target, value), target;
}
Tensor& operator/=(Tensor& target, const Operand& value) {
  return update("/=", Binary::Div, div, target, value), target;
}

void operator+=(Tensor&& view, const Operand& value) { require_view(view), view += value; }
void operator-=(Tensor&& view, const Operand& value) { require_view(view), view -= value; }
void operator*=(Tensor&& view, const Operand& value) { require_view(view), view *= value; }
void operator/=(Tensor&& view, const Operand& value) { require_view(view), view /= value; }

}  // namespace backtape
