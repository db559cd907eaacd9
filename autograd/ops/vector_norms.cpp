// Norms, and the variance and deviation, which are norms about the mean. Powers overflow or vanish long before
// their root does, so where they might, the elements are divided by the largest first.

#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/reducer.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using namespace detail;
using kernels::Reduction;

/// Below this, a sum of squares may have lost terms that matter.
double tiny_for(DType type) { return type == kFloat32 ? 1e-28 : 1e-280; }

bool are_ordinary(const Tensor& values) {
  if (is_transforming()) return false;
  const Unrecorded unrecorded;
  if (values.numel() == 0) return true;
  return (values.numel() == 1 ? values : amin(values)).item() >= tiny_for(values.dtype()) && all_finite(values);
}

Tensor about_centre(const Piece& piece) { return piece[1].defined() ? piece[0] - piece[1] : piece[0]; }
Tensor distance(const Piece& piece) { return abs(about_centre(piece)); }

/// The means, found as offsets from the first elements. That of a constant is the constant itself.
Tensor centres(const Reducer& reduce) {
  const DType type = floating_for(reduce.values.dtype());
  if (reduce.values.numel() == 0) return zeros({}, type);
  const Tensor first = reduce.first().to(type);
  Tensor quick = first + reduce(Reduction::Sum, about_centre, first) / reduce.distinct_count;
  if (all_finite(quick)) return quick;
  const auto share = [&](const Piece& piece) {
    return piece[0] / reduce.distinct_count - piece[1] / reduce.distinct_count;
  };
  return where(isfinite(quick), quick, first + reduce(Reduction::Sum, share, first));
}

/// Σ |x − centre|^p / divisor over the groups of a reduction, and its p-th root. The centre is optional.
class PowerMean {
 public:
  PowerMean(const Reducer& reduce, Tensor centre, double p, int64_t divisor)
      : reduce_(reduce),
        centre_(std::move(centre)),
        p_(p),
        divisor_(static_cast<double>(divisor) * static_cast<double>(std::max<int64_t>(reduce.distinct_count, 1)) /
                 static_cast<double>(std::max<int64_t>(reduce.count, 1))) {}

  Tensor of_squares() const {
    const Tensor quick = divided(quick_squares());
    return all_finite(quick) ? quick : where(isfinite(quick), quick, square(scaled_root()));
  }

  Tensor root() const {
    if (std::isinf(p_)) return reduce_(Reduction::Max, distance, centre_);
    if (p_ == 1) return divided(reduce_(Reduction::Sum, distance, centre_));
    if (p_ != 2) return scaled_root();
    const Tensor squares = divided(quick_squares());
    if (are_ordinary(squares)) return sqrt(squares);
    return where(squares >= tiny_for(squares.dtype()) && isfinite(squares), sqrt(squares), scaled_root());
  }

 private:
  Tensor divided(const Tensor& sums) const { return divisor_ == 1 ? sums : sums / divisor_; }

  Tensor quick_squares() const {
    return centre_.defined() ? reduce_(Reduction::SumOfSquares, about_centre, centre_)
                             : reduce_(Reduction::SumOfSquares);
  }

  Tensor scaled_root() const {
    const Tensor peak = reduce_(Reduction::Max, distance, centre_);
    const Tensor scale = where(peak > 0 && isfinite(peak), peak, 1);
    const auto power = [&](const Piece& piece) { return pow(distance(piece) / piece[2], p_); };
    return scale * pow(divided(reduce_(Reduction::Sum, power, centre_, scale)), 1 / p_);
  }

  const Reducer& reduce_;
  Tensor centre_;
  double p_;
  double divisor_;
};

/// grad · offsets / length, and 0 where the length is.
Tensor along(const Tensor& offsets, const Tensor& length, const Tensor& grad) {
  if (are_ordinary(length)) return offsets * (grad / length);
  const Tensor is_zero = length == 0;
  return offsets / where(is_zero, 1, length) * where(is_zero, 0, grad);
}

/// The variance, or its root. The residuals are the means, and a copy of the root, so that the result may be changed.
struct Variance {
  kinds::Reduction kind;
  ReducedAxes axes;
  int64_t divisor;
  bool is_root;

  std::array<Tensor, 3> run(const Tensor& x) const {
    const Reducer reduce(x, axes);
    const Tensor centre = centres(reduce);
    const PowerMean squares(reduce, centre, 2, divisor);
    if (!is_root) return {reduce.result(squares.of_squares()), centre};
    const Tensor root = squares.root();
    return {reduce.result(copy_of(root)), centre, root};
  }
  Tensor partial(const Tensor& g, const Call& call) const {
    const Tensor x = call.input(0);
    Tensor offsets = x - call.value(1);
    // The residuals have no history, so what depends on x is computed again.
    if (!is_final()) offsets = offsets - axes.with_keepdim().sum(offsets) / axes.count(x.shape());
    if (!is_root) return offsets * (2 * g / divisor);
    return along(offsets, is_final() ? call.value(2) : dispatch(Variance{kind, axes.with_keepdim(), divisor, true}, x),
                 g / divisor);
  }
  Variance batched(int64_t /*size*/) const { return {kind, axes.batched(), divisor, is_root}; }
  auto attributes() const { return std::tie(axes, divisor); }
};

Tensor variance(const char* name, const Input& x, const Axes& named, VarianceOptions options, bool is_root) {
  const OpScope scope(name, x.where);
  const auto axes = ReducedAxes::of(x.shape(), named, options.keepdim);
  return dispatch(
      Variance{
          {name, kFirst | kResiduals}, axes, std::max<int64_t>(axes.count(x.shape()) - options.correction, 0), is_root},
      x);
}

/// The residual is a copy of the result.
struct Norm {
  static constexpr kinds::Reduction kind{"norm", kFirst | kResiduals};
  ReducedAxes axes;
  double p;
  bool is_differentiated;

  std::array<Tensor, 2> run(const Tensor& x) const {
    const Reducer reduce(x, axes);
    Tensor length = PowerMean(reduce, {}, p, 1).root();
    Tensor copy = is_differentiated ? copy_of(length) : Tensor();
    return {reduce.result(std::move(length)), std::move(copy)};
  }
  Tensor partial(const Tensor& g, const Call& call) const {
    const Tensor x = call.input(0);
    if (p == 1) return sign(x) * g;
    const Tensor length = is_final() ? call.value(1) : dispatch(Norm{axes.with_keepdim(), p, true}, x);
    if (p == 2) return along(x, length, g);
    if (!std::isinf(p)) return sign(x) * pow(where(x == 0, 1, abs(x) / where(length == 0, 1, length)), p - 1) * g;
    const Tensor winners = (abs(x) == length).to(x.dtype());
    return sign(x) * winners * (g / axes.with_keepdim().sum(winners));
  }
  Norm batched(int64_t /*size*/) const { return {axes.batched(), p, is_differentiated}; }
  auto attributes() const { return std::tie(axes, p); }
};

}  // namespace

Tensor var(const Input& x, const Axes& axes, VarianceOptions options) {
  return variance("var", x, axes, options, false);
}
Tensor std(const Input& x, const Axes& axes, VarianceOptions options) {
  return variance("std", x, axes, options, true);
}

Tensor norm(const Input& x, double p, const Axes& axes, Flag keepdim) {
  const OpScope scope("norm", x.where);
  require_floating(x);
  require(p > 0, "p must be above 0, and is {}", p);
  const Norm op{ReducedAxes::of(x.shape(), axes, keepdim), p, is_differentiated(x)};
  require(op.axes.count(x.shape()) > 0 || !std::isinf(p), "there are no elements along the axes {} of {}", axes,
          x.shape());
  return dispatch(op, x);
}

}  // namespace backtape
