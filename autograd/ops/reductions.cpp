#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/reducer.h>
#include <backtape/autograd/shard.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using namespace detail;
using kernels::Reduction;

/// The terms of a reduction in another type.
auto converted_to(DType type) {
  return [type](const Piece& piece) { return piece[0].to(type); };
}

struct Sum {
  static constexpr kinds::Linear kind{"sum"};
  ReducedAxes axes;
  bool is_of_a_shard = false;

  Tensor run(const Tensor& x) const {
    const Reducer reduce(x, axes);
    Tensor totals = x.dtype() < kInt64 ? reduce(Reduction::Sum, converted_to(kInt64)) : reduce(Reduction::Sum);
    if (reduce.count != reduce.distinct_count) totals = totals * (reduce.count / reduce.distinct_count);
    return reduce.result(std::move(totals));
  }
  void transpose(ReverseStep& step) const {
    // Only the user knows whether such a sum is the loss, or is about to be divided by this rank's examples.
    require(!is_of_a_shard || !is_filling_grads(),
            "it adds up this rank's examples alone; take their mean, or the DataParallel's batch_sum");
    step.give(0, step.grad().reshape(axes.kept(step.input_shape(0))).expand(step.input_shape(0)));
  }
  Sum batched(int64_t /*size*/) const { return {axes.batched(), is_of_a_shard}; }
  Summation summation() const { return {axes.bits, false}; }
  auto attributes() const { return std::tie(axes); }
};

struct Mean {
  static constexpr kinds::Linear kind{"mean"};
  ReducedAxes axes;

  static Tensor means(const Reducer& reduce) {
    const int64_t count = reduce.distinct_count;
    if (!is_floating(reduce.values.dtype()))
      return (reduce(Reduction::Sum, converted_to(kFloat64)) / count).to(kFloat32);
    const Tensor totals = reduce(Reduction::Sum);
    if (count == 0 || all_finite(totals)) return totals / count;
    // A total can overflow although its mean fits.
    return where(isfinite(totals), totals / count,
                 reduce(Reduction::Sum, [&](const Piece& piece) { return piece[0] / count; }));
  }
  Tensor run(const Tensor& x) const {
    const Reducer reduce(x, axes);
    return reduce.result(means(reduce));
  }
  void transpose(ReverseStep& step) const {
    const Shape& shape = step.input_shape(0);
    step.give(0, (step.grad() / axes.count(shape)).reshape(axes.kept(shape)).expand(shape));
  }
  Mean batched(int64_t /*size*/) const { return {axes.batched()}; }
  Summation summation() const { return {axes.bits, true}; }
  auto attributes() const { return std::tie(axes); }
};

struct Extreme {
  kinds::Reduction kind;
  ReducedAxes axes;
  Reduction reduction;

  Tensor run(const Tensor& x) const {
    const Reducer reduce(x, axes);
    return reduce.result(reduce(reduction));
  }
  Tensor partial(const Tensor& g, const Call& call) const {
    const Tensor x = call.input(0);
    const Tensor winners = (x == call.value(0).reshape(axes.kept(x.shape()))).to(g.dtype());
    return winners * (g / axes.with_keepdim().sum(winners));
  }
  Extreme batched(int64_t /*size*/) const { return {kind, axes.batched(), reduction}; }
  auto attributes() const { return std::tie(axes); }
};

Tensor extreme(const char* name, Reduction reduction, const Input& x, const Axes& named, bool keepdim) {
  const OpScope scope(name, x.where);
  const auto axes = ReducedAxes::of(x.shape(), named, keepdim);
  require(axes.count(x.shape()) > 0, "there are no elements along the axes {} of {}", named, x.shape());
  return dispatch(Extreme{{name, kFirst | kResult}, axes, reduction}, x);
}

/// `all` is the least truth value, and `any` the greatest.
struct Truth {
  kinds::Constant kind;
  ReducedAxes axes;
  Reduction reduction;

  Tensor run(const Tensor& x) const {
    const Reducer reduce(x, axes);
    return reduce.result(x.dtype() == kBool ? reduce(reduction) : reduce(reduction, converted_to(kBool)));
  }
  Truth batched(int64_t /*size*/) const { return {kind, axes.batched(), reduction}; }
  auto attributes() const { return std::tie(axes); }
};

Tensor truth(const char* name, Reduction reduction, const Input& x, const Axes& axes, bool keepdim) {
  const OpScope scope(name, x.where);
  return dispatch(Truth{name, ReducedAxes::of(x.shape(), axes, keepdim), reduction}, x);
}

/// The residuals are a shift that prevents overflow, exp(x − shift), and the totals of that.
struct LogSumExp {
  static constexpr kinds::Reduction kind{"logsumexp", kFirst | kResiduals};
  ReducedAxes axes;
  bool is_differentiated;

  std::array<Tensor, 4> run(const Tensor& x) const {
    const Reducer reduce(x, axes);
    const Tensor peak = reduce(Reduction::Max).to(floating_for(x.dtype()));
    const Tensor shift = where(isfinite(peak), peak, 0);
    const auto power = [](const Piece& piece) { return exp(piece[0] - piece[1]); };
    const Tensor powers = is_differentiated ? power({reduce.values, shift}) : Tensor();
    Tensor totals = is_differentiated ? axes.with_keepdim().sum(powers) : reduce(Reduction::Sum, power, shift);
    if (reduce.count != reduce.distinct_count) totals *= reduce.count / reduce.distinct_count;
    return {reduce.result(log(totals) + shift), shift, powers, totals};
  }
  Tensor partial(const Tensor& g, const Call& call) const {
    if (is_final()) return (call.value(2) * (g / call.value(3))).expand(call.input_shape(0));
    const Tensor powers = exp(call.input(0) - call.value(1));
    return powers * (g / axes.with_keepdim().sum(powers));
  }
  LogSumExp batched(int64_t /*size*/) const { return {axes.batched(), is_differentiated}; }
  auto attributes() const { return std::tie(axes); }
};

/// Over one axis.
struct Prod {
  static constexpr kinds::Reduction kind{"prod", kFirst | kResult};
  ReducedAxes axes;

  Tensor run(const Tensor& x) const {
    const Reducer reduce(is_dense(x) ? x : copy_of(x), axes);
    return reduce.result(reduce(Reduction::Product));
  }
  /// An element's slope is the product of the others. Dividing finds that only if the whole is an ordinary number.
  Tensor partial(const Tensor& g, const Call& call) const {
    const Tensor x = call.input(0);
    const Tensor whole = call.value(0).reshape(axes.kept(x.shape()));
    if (is_final() && all_finite(log(abs(whole) - (x.dtype() == kFloat32 ? 1e-30 : 1e-290)))) return whole / x * g;
    const int64_t axis = std::countr_zero(axes.bits);
    const auto of_earlier = [&](const Tensor& t) { return shifted(cumprod(t, axis), axis, 1); };
    return g * of_earlier(x) * flip(of_earlier(flip(x, axis)), axis);
  }
  Prod batched(int64_t /*size*/) const { return {axes.batched()}; }
  auto attributes() const { return std::tie(axes); }
};

}  // namespace

Tensor ReducedAxes::sum(const Tensor& x) const { return dispatch(Sum{*this}, x); }

Tensor sum(const Input& x, const Axes& axes, Flag keepdim) {
  const OpScope scope("sum", x.where);
  const bool is_of_a_shard =
      is_sharded(x) && scope.is_outermost() && x.dim() > 0 && (axes.empty() || axes.size() == x.dim());
  return dispatch(Sum{ReducedAxes::of(x.shape(), axes, keepdim), is_of_a_shard}, x);
}

Tensor mean(const Input& x, const Axes& axes, Flag keepdim) {
  const OpScope scope("mean", x.where);
  const Mean op{ReducedAxes::of(x.shape(), axes, keepdim)};
  Tensor result = dispatch(op, x);
  // The ranks' gradients are averaged, so a mean over the examples stands for the whole batch's.
  if (axes.empty() || (op.axes.has(0) && x.size(0) != 1)) result.impl().sharded = false;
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
  return dispatch(LogSumExp{ReducedAxes::of(x.shape(), axes, keepdim), is_differentiated(x)}, x);
}

Tensor prod(const Input& x, const Axes& axes, Flag keepdim) {
  const OpScope scope("prod", x.where);
  const ReducedAxes all = ReducedAxes::of(x.shape(), axes, keepdim);
  Tensor result = all.bits == 0 ? x.to(std::max(x.dtype(), kInt64)).clone() : x.to(std::max(x.dtype(), kInt64));
  for (int64_t axis = x.dim(); axis-- > 0;) {
    if (all.has(axis)) result = dispatch(Prod{{1U << axis, keepdim}}, result);
  }
  return result;
}

Tensor normalize(const Input& x, double p, Axis axis, double eps) {
  const OpScope scope("normalize", x.where);
  return x / clamp(norm(x, p, int64_t{axis}, true), eps);
}

Tensor cosine_similarity(const Input& a, const Tensor& b, Axis axis, double eps) {
  const OpScope scope("cosine_similarity", a.where);
  const Shape shape = broadcast_shapes(a.shape(), b.shape());
  // Each is scaled before it is repeated along the other axes.
  const int64_t from_the_end = wrap_axis(axis, shape) - shape.size();
  const auto unit = [&](const Tensor& x) {
    const bool is_whole = x.dim() >= -from_the_end && x.size(from_the_end) == shape[from_the_end];
    return normalize(is_whole ? x : x.expand(shape), 2, from_the_end, eps);
  };
  return sum(unit(a) * unit(b), from_the_end);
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
