// Element-wise functions that are a few others, or mostly so.

#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/raw.h>

#include <cfloat>
#include <cmath>

namespace backtape {

using namespace detail;

namespace {

struct Lerp {
  static constexpr kinds::Elementwise kind = [] {
    constexpr Reads kWeight = kSecond << 1;
    kinds::Elementwise own("lerp", kWeight, kWeight);
    own.reads[2] = kFirst | kSecond;
    return own;
  }();

  static Tensor run(const Tensor& start, const Tensor& end, const Tensor& weight) {
    return map(start.dtype(), {kernels::of(start.dtype()).lerp}, start, end, weight);
  }
  static Tensor partial(size_t input, const Tensor& g, const Call& call) {
    return g * (input == 2 ? call.input(1) - call.input(0) : input == 1 ? call.input(2) : 1 - call.input(2));
  }
};

}  // namespace

Tensor clamp(const Input& x, const Tensor& low, const Tensor& high) {
  const OpScope scope("clamp", x.where);
  require(low.defined() || high.defined(), "needs at least one bound");
  // A NaN in a bound is taken.
  const auto or_nan = [](const Tensor& is_beyond, const Tensor& bound) {
    return !is_transforming() && all_finite(bound) ? is_beyond : is_beyond || isnan(bound);
  };
  const Tensor raised = low.defined() ? where(or_nan(x < low, low), low, x) : Tensor(x);
  return high.defined() ? where(or_nan(raised > high, high), high, raised) : raised;
}

Tensor xlogy(const Operand& x, const Operand& y) {
  const OpScope scope("xlogy", x.where);
  const DType type = floating_for(result_type(x, y));
  const Promoted factor(x, type);
  const Promoted base(y, type);
  Tensor logarithm = log(*base);
  if (is_transforming() || !all_finite(logarithm))
    logarithm = log(where(*factor == 0 && (*base <= 0 || *base == INFINITY), 1, *base));
  return *factor * std::move(logarithm);
}

Tensor lerp(const Input& start, const Tensor& end, const Operand& weight) {
  const OpScope scope("lerp", start.where);
  require_same_floating(start, end);
  const DType type = result_type(start, weight);
  const Tensor share = *Promoted(weight, type);
  if (!is_tracing()) return dispatch(Lerp{}, *Promoted(start, type), *Promoted(end, type), share);
  // Plain arithmetic can be fused and exported.
  const Tensor is_past_half = share >= 0.5;
  return where(is_past_half, end, start) + (share - is_past_half) * (end - start);
}

Tensor glu(const Input& x, Axis axis) {
  const OpScope scope("glu", x.where);
  require(x.size(wrap_axis(axis, x.shape())) % 2 == 0, "axis {} of {} has no two halves", axis, x.shape());
  Tensor halves[2];
  chunk_into(halves, x, axis);
  return halves[0] * sigmoid(halves[1]);
}

Tensor prelu(const Input& x, const Tensor& weight) {
  const OpScope scope("prelu", x.where);
  require_same_floating(x, weight);
  require(weight.dim() <= 1 && (weight.numel() == 1 || (x.dim() > 1 && weight.numel() == x.size(1))),
          "a weight of shape {} does not fit the channels of {}", weight.shape(), x.shape());
  const Tensor slope = weight.reshape(weight.numel() == 1 ? Shape() : Shape::filled(x.dim() - 1, 1).with(0, -1));
  return x * where(x > 0, 1, slope);
}

Tensor nan_to_num(const Input& x, double nan, std::optional<double> posinf, std::optional<double> neginf) {
  const OpScope scope("nan_to_num", x.where);
  if (!is_floating(x.dtype()) || (!is_transforming() && all_finite(x))) return x.clone();
  const double largest = x.dtype() == kFloat32 ? FLT_MAX : DBL_MAX;
  return where(x == INFINITY, posinf.value_or(largest),
               where(x == -INFINITY, neginf.value_or(-largest), where(isnan(x), nan, x)));
}

}  // namespace backtape
