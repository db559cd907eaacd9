#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/reducer.h>
#include <backtape/autograd/shard.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using detail::Piece;
using detail::Reducer;
using kernels::Reduction;

/// The terms of a reduction in another type.
auto converted_to(DType type) {
  return [type](const Piece& piece) { return piece[0].to(type); };
}

Tensor extreme(const char* name, Reduction reduction, const Input& x, const Axes& axes, bool keepdim) {
  const OpScope scope(name, x.where);
  const Reducer reduce(x, axes, keepdim);
  require(reduce.count > 0, "there are no elements along the axes {} of {}", axes, x.shape());
  Tensor result = reduce.result(reduce(reduction));
  Saved y = save(result);
  return detail::record_builtin(name, std::move(result),
                                wrt(x, [x = save(x), y = std::move(y), kept = reduce.kept](const Tensor& grad) {
                                  const Tensor winners = (*x == y->reshape(kept)).to(grad.dtype());
                                  return winners * (grad.reshape(kept) / sum_to(winners, kept));
                                }));
}

Tensor truth(const char* name, Reduction reduction, const Input& x, const Axes& axes, bool keepdim) {
  const OpScope scope(name, x.where);
  const Reducer reduce(x, axes, keepdim);
  return reduce.result(x.dtype() == kBool ? reduce(reduction) : reduce(reduction, converted_to(kBool)));
}

Tensor means(const Reducer& reduce) {
  const detail::Unrecorded unrecorded;
  const int64_t count = reduce.distinct_count;
  if (!is_floating(reduce.values.dtype())) return (reduce(Reduction::Sum, converted_to(kFloat64)) / count).to(kFloat32);
  const Tensor totals = reduce(Reduction::Sum);
  if (count == 0 || all_finite(totals)) return totals / count;
  // A total can overflow although its mean fits.
  return where(isfinite(totals), totals / count,
               reduce(Reduction::Sum, [&](const Piece& piece) { return piece[0] / count; }));
}

/// Running sums from either end. They are kept in the widest type, so that float32 does not stall.
Tensor running_sums(const Tensor& x, int64_t axis, bool backwards) {
  Tensor result = detail::allocate(x.shape(), std::max(x.dtype(), kInt64));
  const bool is_ready = x.is_contiguous() && x.dtype() == result.dtype();
  if (!is_ready) detail::copy_into(result, x);
  const Tensor& source = is_ready ? x : result;
  const detail::AroundAxis around(x.shape(), axis);
  constexpr int64_t kLanes = 64;
  const int64_t bands = detail::ceil_div(around.inner, kLanes);
  with_type(result.dtype(), [&]<class T>() {
    using Total = std::conditional_t<std::floating_point<T>, double, std::uint64_t>;
    kernels::parallel_for(around.outer * bands, 2 * x.numel(), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t lanes = std::min(kLanes, around.inner - task % bands * kLanes);
        const int64_t step = backwards ? -around.inner : around.inner;
        int64_t at =
            (task / bands * around.length + (backwards ? around.length - 1 : 0)) * around.inner + task % bands * kLanes;
        const T* const from = detail::data<T>(source);
        T* const to = detail::data<T>(result);
        if (lanes == 1) {  // a total in a register, for the common last axis
          Total total = 0;
          for (int64_t i = 0; i < around.length; ++i, at += step)
            to[at] = static_cast<T>(total += static_cast<Total>(from[at]));
          continue;
        }
        Total totals[kLanes] = {};
        for (int64_t i = 0; i < around.length; ++i, at += step) {
          for (int64_t j = 0; j < lanes; ++j)
            to[at + j] = static_cast<T>(totals[j] += static_cast<Total>(from[at + j]));
        }
      }
    });
  });
  return detail::record_builtin("cumsum", std::move(result),
                                wrt(x, [=](const Tensor& grad) { return running_sums(grad, axis, !backwards); }));
}

}  // namespace

Tensor sum(const Input& x, const Axes& axes, Flag keepdim) {
  const OpScope scope("sum", x.where);
  const Reducer reduce(x, axes, keepdim);
  Tensor totals = x.dtype() < kInt64 ? reduce(Reduction::Sum, converted_to(kInt64)) : reduce(Reduction::Sum);
  if (reduce.count != reduce.distinct_count) totals = totals * (reduce.count / reduce.distinct_count);
  // Only the user knows whether such a sum is the loss, or is about to be divided by this rank's examples.
  const bool is_ambiguous =
      detail::is_partial(x) && scope.is_outermost() && x.dim() > 0 && (axes.empty() || axes.size() == x.dim());
  return detail::record_builtin(
      "sum", reduce.result(std::move(totals)),
      wrt(x, [input = x.shape(), kept = reduce.kept, is_ambiguous](const Tensor& grad) {
        require(!is_ambiguous || detail::context.after_backward == nullptr,
                "it adds up this rank's examples alone; take their mean, or the DataParallel's batch_sum");
        return grad.reshape(kept).expand(input);
      }));
}

Tensor mean(const Input& x, const Axes& axes, Flag keepdim) {
  const OpScope scope("mean", x.where);
  const Reducer reduce(x, axes, keepdim);
  Tensor result =
      detail::record_builtin("mean", reduce.result(means(reduce)),
                             wrt(x, [input = x.shape(), kept = reduce.kept, count = reduce.count](const Tensor& grad) {
                               return (grad / count).reshape(kept).expand(input);
                             }));
  // The ranks' gradients are averaged, so a mean over the examples stands for the whole batch's.
  if (axes.empty() || (x.dim() > 0 && reduce.kept[0] != x.size(0))) result.impl().partial = false;
  return result;
}

Tensor amax(const Input& x, const Axes& axes, Flag keepdim) {
  return extreme("amax", Reduction::Max, x, axes, keepdim);
}
Tensor amin(const Input& x, const Axes& axes, Flag keepdim) {
  return extreme("amin", Reduction::Min, x, axes, keepdim);
}
Tensor any(const Input& x, const Axes& axes, Flag keepdim) { return truth("any", Reduction::Max, x, axes, keepdim); }
Tensor all(const Input& x, const Axes& axes, Flag keepdim) { return truth("all", Reduction::Min, x, axes, keepdim); }

Tensor logsumexp(const Input& x, const Axes& axes, Flag keepdim) {
  const OpScope scope("logsumexp", x.where);
  const Reducer reduce(x, axes, keepdim);
  const bool keeps_powers = is_grad_enabled() && x.requires_grad();
  Tensor shift;
  Tensor powers;
  Tensor totals;
  Tensor logs;
  {
    const detail::Unrecorded unrecorded;
    const Tensor peak = reduce(Reduction::Max).to(detail::floating_for(x.dtype()));
    shift = where(isfinite(peak), peak, 0);
    const auto power = [](const Piece& piece) { return exp(piece[0] - piece[1]); };
    if (keeps_powers) powers = power({reduce.values, shift});
    totals = keeps_powers ? sum(powers, axes, true) : reduce(Reduction::Sum, power, shift);
    if (reduce.count != reduce.distinct_count) totals *= reduce.count / reduce.distinct_count;
    logs = log(totals) + shift;
  }
  const auto rule = [x = save(x), shift = save(shift), powers = save(powers), totals = save(totals),
                     kept = reduce.kept](const Tensor& grad) {
    if (!is_grad_enabled()) return (*powers * (grad.reshape(kept) / *totals)).expand(x->shape());
    const Tensor again = exp(*x - *shift);
    return again * (grad.reshape(kept) / sum_to(again, kept));
  };
  return detail::record_builtin("logsumexp", reduce.result(std::move(logs)), wrt(x, rule));
}

Tensor cumsum(const Input& x, Axis axis) {
  const OpScope scope("cumsum", x.where);
  return running_sums(x, detail::wrap_axis(axis, x.shape()), false);
}

Tensor sum_to(const Input& x, const Shape& shape) {
  const OpScope scope("sum_to", x.where);
  const int64_t added = x.dim() - shape.size();
  Axes axes;
  for (int64_t axis = 0; axis < x.dim() && added >= 0; ++axis) {
    if (axis < added || (shape[axis - added] == 1 && x.shape()[axis] != 1)) axes.push_back(axis);
  }
  Tensor total = axes.empty() ? Tensor(x) : sum(x, axes, axes.size() > added);
  require(added >= 0 && total.shape().part(total.dim() - shape.size(), total.dim()) == shape,
          "cannot sum a gradient of shape {} to its input's {}", x.shape(), shape);
  return total.dim() == shape.size() ? total : total.reshape(shape);
}

}  // namespace backtape
