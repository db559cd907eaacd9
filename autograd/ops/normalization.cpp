#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/fused.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/shard.h>

#include <algorithm>

namespace backtape {
namespace {

using detail::data;
using kernels::Normalization;

/// Runs a kernel over [rows, columns] in bands that the shape alone decides, and returns the total of
/// their sums, if it makes any.
Tensor in_bands(kernels::Kernels::Normalize kernel, DType type, const Normalization& whole, bool has_sums) {
  const int64_t band = std::max<int64_t>(16, 4096 / std::max<int64_t>(whole.columns, 1));
  const int64_t bands = whole.columns == 0 ? 0 : detail::ceil_div(whole.rows, band);
  const Tensor sums = has_sums ? detail::allocate({bands, 2, whole.columns}, type) : Tensor();
  kernels::parallel_for(bands, whole.rows * whole.columns, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t offset = i * band * whole.columns * element_size(type);
      Normalization part = whole;
      part.rows = std::min(band, whole.rows - i * band);
      part.x = static_cast<const std::byte*>(whole.x) + offset;
      if (whole.grad != nullptr) part.grad = static_cast<const std::byte*>(whole.grad) + offset;
      if (whole.out != nullptr) part.out = static_cast<std::byte*>(whole.out) + offset;
      if (has_sums) part.sums = data(sums) + i * 2 * whole.columns * element_size(type);
      kernel(part);
    }
  });
  return has_sums ? sum(sums, 0) : sums;
}

/// A weight or bias of the given shape, or else a constant in its place.
Tensor checked_or(const Tensor& given, double otherwise, const Tensor& x, const Shape& shape) {
  detail::require_same_floating(x, given);
  if (!given.defined()) return full(shape, otherwise, x.dtype());
  require(given.shape() == shape, "an input of shape {} takes parameters and statistics of {}, not {}", x.shape(),
          shape, given.shape());
  return given.contiguous();
}

/// The last axis of a row-major x.
Tensor normalize_rows(const Tensor& x, const Tensor& scale, const Tensor& shift, double eps) {
  const Normalization rows{.rows = x.shape().part(0, x.dim() - 1).numel(), .columns = scale.numel(), .eps = eps};
  Tensor result = detail::allocate_as(x, x.dtype());
  Normalization forward = rows;
  forward.x = data(x), forward.out = data(result), forward.scale = data(scale), forward.shift = data(shift);
  in_bands(kernels::of(x.dtype()).layer_norm, x.dtype(), forward, false);
  return detail::record_builtin(
      "layer_norm", std::move(result), {&x, &scale, &shift},
      [rows, x = save(x), scale = save(scale), shift = save(shift)](BackwardStep& step) {
        if (is_grad_enabled()) {
          return detail::differentiate_composition(step, {*x, *scale, *shift}, [&](const auto& in) {
            const Tensor variance = var(in[0], -1, {.correction = 0, .keepdim = true});
            const Tensor rough = in[0] - mean(in[0], -1, true);
            return (rough - mean(rough, -1, true)) * rsqrt(variance + rows.eps) * in[1] + in[2];
          });
        }
        const Tensor upstream = detail::row_major(step.grad());
        Tensor out = detail::allocate_as(upstream, upstream.dtype());
        Normalization backward = rows;
        backward.x = data(*x), backward.grad = data(upstream), backward.out = data(out), backward.scale = data(*scale);
        const Tensor sums = in_bands(kernels::of(out.dtype()).layer_norm_gradient, out.dtype(), backward, true);
        step.give(0, std::move(out));
        step.give(1, sums[0]);
        step.give(2, sums[1]);
      });
}

/// The channels of x as the columns of a matrix in memory, about a mean.
class Columns {
 public:
  Columns(const Tensor& x, Tensor mean) : x_(laid_out(x)), mean_(std::move(mean)) {}
  static Tensor laid_out(const Tensor& x) { return detail::in_order(x, detail::order_with_last(x.dim(), 1)); }

  Tensor moments(const Tensor& grad) const {
    return in_bands(kernels::of(x_.dtype()).column_moments, x_.dtype(), with(grad), true);
  }
  Tensor affine(const Tensor& scale, const Tensor& shift, const Tensor& grad = {},
                const Tensor& grad_scale = {}) const {
    Tensor out = detail::allocate_as(x_, x_.dtype());
    Normalization all = with(grad);
    all.out = data(out), all.scale = data(scale), all.shift = data(shift);
    if (grad.defined()) all.grad_scale = data(grad_scale);
    in_bands(kernels::of(x_.dtype()).column_affine, x_.dtype(), all, false);
    return out;
  }

 private:
  Normalization with(const Tensor& grad) const {
    return {.rows = x_.shape().without(1).numel(),
            .columns = x_.size(1),
            .x = data(x_),
            .grad = grad.defined() ? data(grad) : nullptr,
            .mean = data(mean_)};
  }

  Tensor x_;
  Tensor mean_;
};

Axes all_but_channels(const Tensor& x) { return detail::order_with_last(x.dim(), 1).part(0, x.dim() - 1); }

/// The values of each channel in a batch, which several processes may hold between them.
struct Population {
  Population(const Tensor& x, bool is_divided)
      : is_divided(is_divided), count(static_cast<double>(x.shape().without(1).numel())) {
    if (is_divided) count = detail::sum_over_ranks(full({}, count, kFloat64)).item();
  }

  /// The mean, from this process's sums.
  Tensor mean_of(const Tensor& sums) const { return (is_divided ? detail::sum_over_ranks(sums) : sums) / count; }

  Tensor standardized(const Tensor& x, double eps) const {
    const auto about_mean = [&](const Tensor& values) {
      return values - mean_of(sum(values, all_but_channels(x), true));
    };
    const Tensor centred = about_mean(about_mean(x));  // twice, for what rounding leaves
    return centred * rsqrt(mean_of(sum(square(centred), all_but_channels(x), true)) + eps);
  }

  /// The mean and the variance. What rounding left of the first mean shows in the second pass, so that a constant
  /// has itself as its mean.
  std::pair<Tensor, Tensor> statistics(const Tensor& values) const {
    const detail::Unrecorded unrecorded;
    const Tensor rough = mean_of(sum(values, all_but_channels(values)));
    const Tensor moments = mean_of(Columns(values, rough).moments({}));
    if (values.dtype() == kFloat32 && !all_finite(moments))
      return statistics(values.to(kFloat64));  // they may fit there
    const Tensor rest = moments[1];
    return {rough + rest, relu(moments[0] - square(rest))};
  }

  bool is_divided;
  double count;
};

struct BatchNormRule {
  Saved x, scale, shift, mean, inverse;  // inverse: of the deviation
  BatchNormStep options;
  Population population;

  void operator()(BackwardStep& step) const {
    if (is_grad_enabled()) {
      return detail::differentiate_composition(step, {*x, *scale, *shift}, [&](const auto& in) {
        const auto spread = [shape = Shape::filled(in[0].dim(), 1).with(1, in[0].size(1))](const Tensor& v) {
          return v.reshape(shape);
        };
        const Tensor unit =
            options.training ? population.standardized(in[0], options.eps) : (in[0] - spread(*mean)) * spread(*inverse);
        return unit * spread(in[1]) + spread(in[2]);
      });
    }
    const Columns columns(*x, *mean);
    const Tensor upstream = Columns::laid_out(step.grad());
    const Tensor sums = columns.moments(upstream);
    step.give(1, sums[0] * *inverse);
    step.give(2, sums[1]);
    if (!step.needs(0)) return;
    const Tensor direct = *scale * *inverse;
    if (!options.training)
      return step.give(0, upstream * direct.reshape(Shape::filled(upstream.dim(), 1).with(1, direct.numel())));
    // dx = (g − mean(g) − u · mean(g u)) · scale / deviation.
    const Tensor means = (population.is_divided ? detail::gradient_over_ranks(sums) : sums) / -population.count;
    step.give(0, columns.affine(means[0] * *inverse * *inverse * direct, means[1] * direct, upstream, direct));
  }
};

}  // namespace

Tensor layer_norm(const Input& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias, double eps) {
  const OpScope scope("layer_norm", x.where);
  const int64_t first = x.dim() - normalized_shape.size();
  require(!normalized_shape.empty() && first >= 0 && x.shape().part(first, x.dim()) == normalized_shape,
          "an input of shape {} does not end in {}", x.shape(), normalized_shape);
  const Tensor scale = checked_or(weight, 1, x, normalized_shape);
  const Tensor shift = checked_or(bias, 0, x, normalized_shape);
  if (normalized_shape.size() == 1) return normalize_rows(x.contiguous(), scale, shift, eps);
  return normalize_rows(x.flatten(first).contiguous(), scale.flatten(), shift.flatten(), eps).reshape(x.shape());
}

Tensor batch_norm(const Input& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                  const Tensor& bias, BatchNormStep options) {
  const OpScope scope("batch_norm", x.where);
  require(x.dim() >= 2, "takes [batch, channels, ...], not {}", x.shape());
  require(running_mean.defined() == running_var.defined() && (options.training || running_mean.defined()),
          "needs both running statistics, or in training neither");
  const Shape channels = {x.size(1)};
  const Tensor scale = checked_or(weight, 1, x, channels);
  const Tensor shift = checked_or(bias, 0, x, channels);
  Tensor centre = detail::copy_of(checked_or(running_mean, 0, x, channels));
  Tensor variance = checked_or(running_var, 1, x, channels).detach();
  const Tensor values = Columns::laid_out(detail::alias(x, x.shape(), x.strides()));
  const Population population(x, options.training && (detail::is_partial(x) || detail::is_partial(running_mean)));
  if (const double count = population.count; options.training && count > 0) {
    require(count > 1,
            "needs more than one value for each channel in training, and got {}; call eval(), or use drop_last",
            x.shape());
    std::tie(centre, variance) = population.statistics(values);
    centre = centre.to(x.dtype());
    if (running_mean.defined() && detail::context.recomputing == nullptr) {
      running_mean.detach() += options.momentum * (centre - running_mean.detach());
      running_var.detach() += options.momentum * (variance * (count / (count - 1)) - running_var.detach());
    }
  }
  const Tensor inverse = rsqrt(variance + options.eps).to(x.dtype());
  return detail::record_builtin(
      "batch_norm",
      detail::computed_from(running_mean, Columns(values, centre).affine(scale.detach() * inverse, shift)),
      {&x, &scale, &shift},
      BatchNormRule{save(x), save(scale), save(shift), save(centre), save(inverse), options, population});
}

}  // namespace backtape
