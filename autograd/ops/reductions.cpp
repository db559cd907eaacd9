#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using kernels::Reduction;

/// The shapes around a reduction.
struct Plan {
  Plan(const Shape& from, const Axes& axes, bool keepdim) : input(from), kept(from) {
    Shape named = Shape::filled(std::max<int64_t>(from.size(), 1), axes.empty() ? 1 : 0);
    for (const int64_t axis : axes) {
      const int64_t index = detail::wrap_axis(axis, from, from.empty() ? 1 : 0);
      require(named[index]++ == 0, "the axes {} name one twice for the shape {}", axes, from);
    }
    for (int64_t axis = 0; axis < from.size(); ++axis) {
      if (named[axis] != 0) count *= std::exchange(kept[axis], 1);
      if (named[axis] == 0 || keepdim) result_axes.push_back(axis);
    }
  }

  /// The items of a list over the input's axes that belong to the result's.
  Shape for_result(const Shape& list) const {
    Shape picked;
    for (const int64_t axis : result_axes) picked.push_back(list[axis]);
    return picked;
  }

  Shape input;
  Shape kept;  // the input's shape, with 1 for the reduced axes
  Shape result_axes;
  int64_t count = 1;  // elements that go into each result
};

/// Reduces each run of axes that are adjacent in memory in one pass, from the outermost.
Tensor reduce(Reduction reduction, const Tensor& x, const Plan& plan) {
  if (x.numel() == 0) return zeros(plan.for_result(plan.kept), x.dtype());
  Tensor values = plan.count > 1 && detail::is_dense(x) ? x : detail::copy_of(x);
  const Shape order = detail::memory_order(x.shape(), values.strides());
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = x.numel();
  for (const int64_t axis : order) {
    const bool reduced = plan.kept[axis] == 1;
    inner /= x.shape()[axis];
    (reduced ? length : outer) *= x.shape()[axis];
    const auto* next =
        std::find_if(std::ranges::find(order, axis) + 1, order.end(), [&](int64_t a) { return x.shape()[a] > 1; });
    if (length == 1 || (next != order.end() && plan.kept[*next] == 1)) continue;
    Tensor smaller = detail::allocate({outer * inner}, x.dtype());
    kernels::reduce(reduction, x.dtype(), outer, length, inner, detail::data(values), detail::data(smaller));
    reduction = kernels::of_parts(reduction);
    values = std::move(smaller);
    length = 1;
  }
  return detail::alias(values, plan.for_result(plan.kept), plan.for_result(detail::strides_in_order(plan.kept, order)));
}

Tensor extreme(const char* name, Reduction reduction, const Input& x, const Axes& axes, bool keepdim) {
  const OpScope scope(name, x.where);
  const Plan plan(x.shape(), axes, keepdim);
  require(plan.count > 0, "there are no elements along the axes {} of {}", axes, x.shape());
  Tensor result = reduce(reduction, x, plan);
  Saved y = save(result);
  return record(name, std::move(result), wrt(x, [x = save(x), y = std::move(y), kept = plan.kept](const Tensor& grad) {
                  const Tensor winners = (*x == y->reshape(kept)).to(grad.dtype());
                  return winners * (grad.reshape(kept) / sum_to(winners, kept));
                }));
}

Tensor sum_of_squares(const Tensor& x, const Axes& axes, bool keepdim) {
  const Plan plan(x.shape(), axes, keepdim);
  if (plan.count == 1) return sum(square(x), axes, keepdim);
  return record("sum_of_squares", reduce(Reduction::SumOfSquares, x, plan),
                wrt(x, [x = save(x), kept = plan.kept](const Tensor& grad) { return *x * (2 * grad.reshape(kept)); }));
}

/// The p-th root, with a gradient of 0 instead of infinity at zero.
Tensor root(const Tensor& x, double p) {
  if (!x.requires_grad()) return pow(x, 1 / p);
  const Tensor is_zero = x == 0;
  return where(is_zero, 0, pow(where(is_zero, 1, x), 1 / p));
}

/// Running sums from either end. They are kept in the widest type, so that float32 does not stall.
Tensor running_sums(const Tensor& x, int64_t axis, bool backwards) {
  const Tensor source = detail::row_major(x);
  Tensor result = detail::allocate(x.shape(), x.dtype());
  const detail::AroundAxis around(x.shape(), axis);
  constexpr int64_t kLanes = 64;
  const int64_t bands = detail::ceil_div(around.inner, kLanes);
  with_type(x.dtype(), [&]<class T>() {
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
  return record("cumsum", std::move(result),
                wrt(x, [=](const Tensor& grad) { return running_sums(grad, axis, !backwards); }));
}

}  // namespace

Tensor sum(const Input& x, const Axes& axes, bool keepdim) {
  const OpScope scope("sum", x.where);
  if (x.dtype() < kInt64) return sum(x.to(kInt64), axes, keepdim);
  const Plan plan(x.shape(), axes, keepdim);
  return record(
      "sum", reduce(Reduction::Sum, x, plan),
      wrt(x, [input = plan.input, kept = plan.kept](const Tensor& grad) { return grad.reshape(kept).expand(input); }));
}

Tensor mean(const Input& x, const Axes& axes, bool keepdim) {
  const OpScope scope("mean", x.where);
  return sum(x.to(detail::floating_for(x.dtype())), axes, keepdim) / Plan(x.shape(), axes, keepdim).count;
}

Tensor amax(const Input& x, const Axes& axes, bool keepdim) {
  return extreme("amax", Reduction::Max, x, axes, keepdim);
}
Tensor amin(const Input& x, const Axes& axes, bool keepdim) {
  return extreme("amin", Reduction::Min, x, axes, keepdim);
}

Tensor any(const Input& x, const Axes& axes, bool keepdim) {
  const OpScope scope("any", x.where);
  return reduce(Reduction::Max, x.to(kBool), Plan(x.shape(), axes, keepdim));
}

Tensor all(const Input& x, const Axes& axes, bool keepdim) {
  const OpScope scope("all", x.where);
  return !any(!x, axes, keepdim);
}

Tensor logsumexp(const Input& x, const Axes& axes, bool keepdim) {
  const OpScope scope("logsumexp", x.where);
  const Plan plan(x.shape(), axes, keepdim);
  const Tensor real = x.to(detail::floating_for(x.dtype()));
  const Tensor peak = reduce(Reduction::Max, real, Plan(x.shape(), axes, true));
  const Tensor shift = where(isfinite(peak), peak, 0);
  return log(sum(exp(real - shift), axes, keepdim)) + shift.reshape(plan.for_result(plan.kept));
}

Tensor var(const Input& x, const Axes& axes, VarianceOptions options) {
  const OpScope scope("var", x.where);
  const int64_t count = Plan(x.shape(), axes, true).count;
  return sum_of_squares(x - mean(x, axes, true), axes, options.keepdim) /
         std::max<int64_t>(count - options.correction, 0);
}

Tensor std(const Input& x, const Axes& axes, VarianceOptions options) {
  const OpScope scope("std", x.where);
  return root(var(x, axes, options), 2);
}

Tensor norm(const Input& x, double p, const Axes& axes, bool keepdim) {
  const OpScope scope("norm", x.where);
  detail::require_floating(x);
  require(p > 0, "p must be above 0, and is {}", p);
  if (p == 1) return sum(abs(x), axes, keepdim);
  if (p == 2) return root(sum_of_squares(x, axes, keepdim), 2);
  if (std::isinf(p)) return amax(abs(x), axes, keepdim);
  return root(sum(root(abs(x), 1 / p), axes, keepdim), p);
}

Tensor cumsum(const Input& x, int64_t axis) {
  const OpScope scope("cumsum", x.where);
  return running_sums(x.to(std::max(x.dtype(), kInt64)), detail::wrap_axis(axis, x.shape()), false);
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
