#include <backtape/autograd/compiler/trace.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/changes.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/region.h>

#include <algorithm>
#include <set>

namespace backtape {
namespace {

using namespace detail;
using kernels::Binary;

void require_distinct_elements(const Tensor& x) {
  if (x.is_contiguous()) return;
  const Shape order = memory_order(x.shape(), x.strides());
  int64_t covered = 1;
  for (int64_t i = x.dim() - 1; i >= 0; --i) {
    if (x.shape()[order[i]] == 1) continue;
    require(x.strides()[order[i]] >= covered,
            "several elements of the {} tensor share one place in memory, as after expand; clone it first", x.shape());
    covered += (x.shape()[order[i]] - 1) * x.strides()[order[i]];
  }
}

/// Writes over all of its first input, whose memory the result takes over.
struct Assign {
  static constexpr kinds::Elementwise kind{"copy_"};

  static Tensor run(const Tensor& target, const Tensor& values) { return write_into(target, values), alias(target); }
  static Tensor partial(size_t input, const Tensor& g, const Call& /*call*/) { return input == 0 ? zeros_like(g) : g; }
};

void require_followable(const Tensor& target) {
  const Tensor base = base_of(target);
  require(!base.impl().edge.entry || !base.is_leaf(), "cannot change a leaf that has gradients, or a view of one, {}",
          is_grad_enabled() ? "while recording; use a NoGradGuard" : "to a tensor of a transform; assign the handle");
  const bool was_left_out = (is_grad_enabled() && base.requires_grad() && !target.requires_grad()) ||
                            (is_wrapped(base) && !is_wrapped(target));
  require(!was_left_out || target.impl().rewrites != base.impl().rewrites,
          "cannot change a view that was taken under a NoGradGuard while recording");
  require_distinct_elements(base);
}

/// Makes every handle to the target stand for `result`, which has the same elements.
void become(const Tensor& target, const Tensor& result) {
  TensorImpl& impl = target.impl();
  if (!share_storage(target, result)) {  // it has grown into a batch, or is no longer a constant
    const TensorImpl& moved = result.impl();
    impl.storage->is_superseded = true;
    std::tie(impl.storage, impl.data, impl.strides, impl.contiguous) =
        std::tie(moved.storage, moved.data, moved.strides, moved.contiguous);
  }
  impl.wrapper = result.impl().wrapper;
  impl.sharded |= result.impl().sharded;
  if (!is_grad_enabled()) return;
  GradState* const old = impl.edge.entry ? impl.edge.entry->outputs()[impl.edge.output].state.get() : nullptr;
  const bool retains_grad = old != nullptr && std::exchange(old->keeps_grad, false);
  const Tensor retained = retains_grad ? target.grad() : Tensor();
  impl.set_history(result.impl().edge);
  if (retains_grad) target.retain_grad(), target.set_grad(retained);
}

void write(const Tensor& target, const Tensor& values) {
  require_distinct_elements(target);
  if (is_transforming() && write_after_call(target, values)) return;
  if (!is_followed(target, values)) return begin_change(target), write_into(target, values);
  const Tensor base = base_of(target);
  const bool is_pure = is_transforming() && (is_hidden(values) || is_hidden(base));
  if (is_pure) require_changeable(target, values);
  require_followable(target);
  is_pure ? require_reaches_original(target) : begin_change(target);
  if (target.impl().base) {
    const Region region = Region::of(target, base);
    if (is_pure) broadcast_strides(values.shape(), values.strides(), target.shape());  // while the axes are the user's
    become(base, overwritten(base, region, values, true));
    become(target, view_region(base, region));
  } else if (is_pure) {
    const Tensor copy = values.to(base.dtype()).expand(base.shape()).clone();
    become(base, base.is_contiguous() ? copy.contiguous() : copy);
  } else {
    become(base, dispatch(Assign{}, base, values));
  }
  target.impl().rewrites = ++base.impl().rewrites;
}

/// Collects the handles on x's storage that x itself holds.
void find_holders(const Tensor& x, const Tensor& on, std::set<const void*>& found) {
  if (!share_storage(x, on) || !found.insert(x.id()).second) return;
  find_holders(base_of(x), on, found);
  if (x.impl().wrapper) find_holders(x.impl().wrapper->value, on, found);
}

bool is_last_handle(const Tensor& x) {
  if (!x.impl().wrapper || !is_sole_owner(x)) return is_sole_owner(x);
  std::set<const void*> holders;  // a wrapper of `detach` is its own, and shares the storage all the same
  find_holders(x, x, holders);
  return x.impl().storage->is_indexed_copy || holders.size() == x.impl().storage->references;
}

/// `x.clone().fill_(1)` is of use, and `x[rows].fill_(1)` is a mistake.
const Tensor& unless_indexed_copy(const Tensor& temporary, const char* name, Location where) {
  if (temporary.impl().storage->is_indexed_copy) {
    const OpScope scope(name, where);
    require_view(temporary);
  }
  return temporary;  // NOLINT(bugprone-return-const-ref-from-parameter): it is used within the expression
}

void update(const char* name, Binary op, Tensor (*compute)(const Operand&, const Operand&), const Tensor& target,
            const Operand& operand) {
  const OpScope scope(name, operand.where);
  DType type = result_type(target, operand);
  if (op == Binary::Div) type = floating_for(type);
  require_holdable(target, type);
  const Promoted value(operand, type);
  if (is_followed(target, *value) || is_tracing()) {
    // Products save their operands, which the write would spoil.
    const bool saves = op == Binary::Mul || op == Binary::Div;
    const bool shared = share_storage(*value, target);
    return write(target, compute(saves ? target.clone() : target, saves && shared ? (*value).clone() : *value));
  }
  if (type != target.dtype() || type == kBool) return write(target, compute(target, *value));
  require_distinct_elements(target);
  begin_change(target);
  map_into(target, {kernels::of(type).binary[op]}, target, safe_from(target, *value));
}

}  // namespace

bool detail::is_followed(const Tensor& target, const Tensor& values) {
  if (is_transforming() && (is_wrapped(values) || is_wrapped(base_of(target)))) return true;
  return is_grad_enabled() && is_floating(target.dtype()) &&
         (needs_gradient(values) || base_of(target).requires_grad());
}

void detail::require_view(const Tensor& temporary) {
  require(!is_last_handle(temporary),
          "the left side is a temporary copy, so the change would be lost. Indexing by a tensor copies: put all the "
          "indices in one pair of brackets, and assign to that");
}

void detail::require_holdable(const Tensor& target, DType result) {
  require(is_floating(target.dtype()) || result == target.dtype() || (result == kInt64 && target.dtype() == kUInt8),
          "the result is {}, which the {} {} tensor cannot hold", result, target.dtype(), target.shape());
}

Tensor Tensor::copy_(const Operand& values) const& {
  const OpScope scope("copy_", values.where);
  write(*this, values.tensor != nullptr ? *values.tensor : full({}, values.number, dtype()));
  return *this;
}

Tensor Tensor::fill_(Scalar value, Location where) const& { return copy_({value, where}); }
Tensor Tensor::zero_(Location where) const& { return fill_(0, where); }

Tensor Tensor::masked_fill_(const Tensor& mask, Scalar value, Location where) const& {
  const OpScope scope("masked_fill_", where);
  return copy_(masked_fill(mask, value));
}

Tensor Tensor::copy_(const Operand& values) const&& {
  return unless_indexed_copy(*this, "copy_", values.where).copy_(values);
}
Tensor Tensor::fill_(Scalar value, Location where) const&& {
  return unless_indexed_copy(*this, "fill_", where).fill_(value, where);
}
Tensor Tensor::zero_(Location where) const&& { return unless_indexed_copy(*this, "zero_", where).zero_(where); }
Tensor Tensor::masked_fill_(const Tensor& mask, Scalar value, Location where) const&& {
  return unless_indexed_copy(*this, "masked_fill_", where).masked_fill_(mask, value, where);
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
