// Norms, and the variance and deviation, which are norms about the mean. Powers overflow or vanish long before
// their root does, so where they might, the elements are divided by the largest first.

#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/reducer.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using detail::Piece;
using detail::Reducer;
using kernels::Reduction;

/// Below this, a sum of squares may have lost terms that matter.
double tiny_for(DType type) { return type == kFloat32 ? 1e-28 : 1e-280; }

bool are_ordinary(const Tensor& values) {
  const detail::Unrecorded unrecorded;
  if (values.numel() == 0) return true;
  return (values.numel() == 1 ? values : amin(values)).item() >= tiny_for(values.dtype()) && all_finite(values);
}

Tensor about_centre(const Piece& piece) { return piece[1].defined() ? piece[0] - piece[1] : piece[0]; }
Tensor distance(const Piece& piece) { return abs(about_centre(piece)); }

/// The means, found as offsets from the first elements. That of a constant is the constant itself.
Tensor centres(const Reducer& reduce) {
  const detail::Unrecorded unrecorded;
  const DType type = detail::floating_for(reduce.values.dtype());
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

  detail::Unrecorded unrecorded_;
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

Tensor norm_gradient(const Tensor& x, const Tensor& length, double p, const Tensor& grad) {
  if (p == 2) return along(x, length, grad);
  if (p == 1) return sign(x) * grad;
  if (!std::isinf(p)) return sign(x) * pow(where(x == 0, 1, abs(x) / where(length == 0, 1, length)), p - 1) * grad;
  const Tensor winners = (abs(x) == length).to(x.dtype());
  return sign(x) * winners * (grad / sum_to(winners, grad.shape()));
}

/// A copy for a rule, so that the result itself may be changed in place.
Saved save_copy(const Tensor& input, const Tensor& step) {
  return is_grad_enabled() && input.requires_grad() ? save(detail::copy_of(step)) : Saved();
}

/// x about its means, which have a history if backward is being recorded.
Tensor offsets_of(const Tensor& x, const Tensor& centre, const Axes& axes) {
  const Tensor offsets = x - centre;
  return is_grad_enabled() ? offsets - mean(offsets, axes, true) : offsets;
}

}  // namespace

Tensor var(const Input& x, const Axes& axes, VarianceOptions options) {
  const OpScope scope("var", x.where);
  const Reducer reduce(x, axes, options.keepdim);
  const int64_t divisor = std::max<int64_t>(reduce.count - options.correction, 0);
  const Tensor centre = centres(reduce);
  const Tensor variance = PowerMean(reduce, centre, 2, divisor).of_squares();
  return detail::record_builtin(
      "var", reduce.result(variance),
      wrt(x, [x = save(x), centre = save(centre), axes, kept = reduce.kept, divisor](const Tensor& grad) {
        return offsets_of(*x, *centre, axes) * (2 * grad.reshape(kept) / divisor);
      }));
}

Tensor std(const Input& x, const Axes& axes, VarianceOptions options) {
  const OpScope scope("std", x.where);
  const Reducer reduce(x, axes, options.keepdim);
  const int64_t divisor = std::max<int64_t>(reduce.count - options.correction, 0);
  const Tensor centre = centres(reduce);
  const Tensor deviation = PowerMean(reduce, centre, 2, divisor).root();
  return detail::record_builtin("std", reduce.result(deviation),
                                wrt(x, [x = save(x), centre = save(centre), y = save_copy(x, deviation), axes,
                                        kept = reduce.kept, divisor, options](const Tensor& grad) {
                                  const Tensor length =
                                      is_grad_enabled() ? backtape::std(*x, axes, {options.correction, true}) : *y;
                                  return along(offsets_of(*x, *centre, axes), length, grad.reshape(kept) / divisor);
                                }));
}

Tensor norm(const Input& x, double p, const Axes& axes, Flag keepdim) {
  const OpScope scope("norm", x.where);
  detail::require_floating(x);
  require(p > 0, "p must be above 0, and is {}", p);
  const Reducer reduce(x, axes, keepdim);
  require(reduce.count > 0 || !std::isinf(p), "there are no elements along the axes {} of {}", axes, x.shape());
  const Tensor length = PowerMean(reduce, {}, p, 1).root();
  return detail::record_builtin(
      "norm", reduce.result(length),
      wrt(x, [x = save(x), y = save_copy(x, length), p, axes, kept = reduce.kept](const Tensor& grad) {
        return norm_gradient(*x, is_grad_enabled() ? norm(*x, p, axes, true) : *y, p, grad.reshape(kept));
      }));
}

}  // namespace backtape
