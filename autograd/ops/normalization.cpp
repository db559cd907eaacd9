#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/shard.h>

#include <algorithm>
#include <cfloat>

namespace backtape {
namespace {

using namespace detail;
using kernels::Normalization;

/// Runs a kernel over [rows, columns] in bands that the shape alone decides, and returns the total of their sums, if it
/// makes any. If there are `examples`, each has its own rows, values for the columns, and sums.
Tensor in_bands(kernels::Kernels::Normalize kernel, DType type, const Normalization& whole, bool has_sums,
                std::optional<int64_t> examples = {}) {
  const int64_t band = std::max<int64_t>(16, 4096 / std::max<int64_t>(whole.columns, 1));
  const int64_t bands = whole.columns == 0 ? 0 : ceil_div(whole.rows, band);
  const Shape each = {bands, 2, whole.columns};
  const Tensor sums = has_sums ? allocate(examples ? each.inserted(0, *examples) : each, type) : Tensor();
  const int64_t row_bytes = whole.columns * element_size(type);
  parallel_for(examples.value_or(1) * bands, examples.value_or(1) * whole.rows * whole.columns,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   const auto [example, first] = std::pair(i / bands, i % bands * band);
                   Normalization part = whole;
                   const auto advance = [&]<class T>(T*& pointer, int64_t rows) {
                     if (pointer != nullptr)
                       pointer = const_cast<std::byte*>(static_cast<const std::byte*>(pointer)) + rows * row_bytes;
                   };
                   part.rows = std::min(band, whole.rows - first);
                   const int64_t row = example * whole.rows + first;
                   advance(part.x, row), advance(part.grad, row), advance(part.out, row);
                   for (const void** values : {&part.mean, &part.scale, &part.shift, &part.grad_scale})
                     advance(*values, example);
                   if (has_sums) part.sums = data(sums) + i * 2 * row_bytes;
                   kernel(part);
                 }
               });
  return !has_sums ? sums : examples ? sum(sums, 1).transpose(0, 1) : sum(sums, 0);
}

/// A weight or bias of the given shape, or else a constant in its place.
Tensor checked_or(const Tensor& given, double otherwise, const Tensor& x, const Shape& shape) {
  require_same_floating(x, given);
  if (!given.defined()) return full(shape, otherwise, x.dtype());
  require(given.shape() == shape, "an input of shape {} takes parameters and statistics of {}, not {}", x.shape(),
          shape, given.shape());
  return given;
}

/// Over the last axis.
struct LayerNorm {
  static constexpr kinds::Fused kind{"layer_norm"};
  static constexpr size_t kValueCount = 1;
  double eps;
  bool is_centred;

  Normalization rows_of(const Tensor& x, const Tensor& scale, const Tensor& out) const {
    return {.rows = x.shape().without(-1).numel(),
            .columns = x.size(-1),
            .x = data(x),
            .out = data(out),
            .scale = data(scale),
            .eps = eps,
            .is_centred = is_centred};
  }
  Tensor run(const Tensor& input, const Tensor& weight, const Tensor& bias) const {
    const auto [x, scale, shift] = std::tuple(row_major(input), row_major(weight), row_major(bias));
    Tensor result = allocate_as(x, x.dtype());
    Normalization rows = rows_of(x, scale, result);
    rows.shift = data(shift);
    in_bands(kernels::of(x.dtype()).layer_norm, x.dtype(), rows, false);
    return result;
  }
  void backward(ReverseStep& step) const {
    const Tensor upstream = row_major(step.grad());
    const Tensor x = row_major(step.input(0));
    const Tensor scale = row_major(step.input(1));
    Tensor out = allocate_as(upstream, upstream.dtype());
    Normalization rows = rows_of(x, scale, out);
    rows.grad = data(upstream);
    const Tensor sums = in_bands(kernels::of(out.dtype()).layer_norm_gradient, out.dtype(), rows, true);
    step.give(0, std::move(out));
    step.give(1, sums[0]);
    step.give(2, sums[1]);
  }
  Tensor composed(const Tensor& x, const Tensor& scale, const Tensor& shift) const {
    if (!is_centred) return x * rsqrt(mean(square(x), -1, true) + eps) * scale + shift;
    const Tensor rough = x - mean(x, -1, true);
    return (rough - mean(rough, -1, true)) * rsqrt(var(x, -1, {.correction = 0, .keepdim = true}) + eps) * scale +
           shift;
  }
  Values batch(const BatchStep& step) const {
    if (step.is_mapped[1] + step.is_mapped[2] != 0) return {};
    return {dispatch(*this, step.inputs[0], step.inputs[1], step.inputs[2])};
  }
  auto attributes() const { return std::tie(eps, is_centred); }
};

/// The channels of x as the columns of a matrix in memory, about a mean for each channel, or for each of each example.
class Columns {
 public:
  Columns(const Tensor& x, const Tensor& mean) : x_(laid_out(x)), mean_(row_major(mean)) {}
  static Tensor laid_out(const Tensor& x) { return in_order(x, order_with_last(x.dim(), 1)); }

  Tensor moments(const Tensor& grad) const {
    return in_bands(kernels::of(x_.dtype()).column_moments, x_.dtype(), with(grad), true, examples());
  }
  Tensor affine(const Tensor& scale, const Tensor& shift, const Tensor& grad = {},
                const Tensor& grad_scale = {}) const {
    Tensor out = allocate_as(x_, x_.dtype());
    Normalization all = with(grad);
    all.out = data(out), all.scale = data(scale), all.shift = data(shift);
    if (grad.defined()) all.grad_scale = data(grad_scale);
    in_bands(kernels::of(x_.dtype()).column_affine, x_.dtype(), all, false, examples());
    return out;
  }

 private:
  std::optional<int64_t> examples() const { return mean_.dim() == 2 ? std::optional(x_.size(0)) : std::nullopt; }
  Normalization with(const Tensor& grad) const {
    return {.rows = x_.shape().without(1).part(examples() ? 1 : 0, x_.dim() - 1).numel(),
            .columns = x_.size(1),
            .x = data(x_),
            .grad = grad.defined() ? data(grad) : nullptr,
            .mean = data(mean_)};
  }

  Tensor x_;
  Tensor mean_;
};

Tensor over_channels(const Tensor& values, const Tensor& x) {
  return values.reshape(Shape::filled(x.dim(), 1).with(1, x.size(1)));
}

Axes all_but_channels(const Tensor& x) { return order_with_last(x.dim(), 1).part(0, x.dim() - 1); }

/// The values of each channel in a batch, which several processes may hold between them.
struct Population {
  Population(const Tensor& x, bool is_divided)
      : is_divided(is_divided), count(static_cast<double>(x.shape().without(1).numel())) {
    if (is_divided) count = sum_over_ranks(full({}, count, kFloat64)).item();
  }

  /// The mean, from this process's sums.
  Tensor mean_of(const Tensor& sums) const { return (is_divided ? sum_over_ranks(sums) : sums) / count; }

  Tensor standardized(const Tensor& x, double eps) const {
    const auto about_mean = [&](const Tensor& values) {
      return values - mean_of(sum(values, all_but_channels(x), true));
    };
    const Tensor centred = about_mean(about_mean(x));  // twice, for what rounding leaves
    return centred * rsqrt(mean_of(sum(square(centred), all_but_channels(x), true)) + eps);
  }

  bool is_divided;
  double count;
};

/// Each channel's mean and variance. What rounding left of the first mean shows in the second pass, so
/// that a constant has itself as its mean.
struct BatchStatistics {
  static constexpr kinds::Constant kind{"batch_statistics"};
  Population population;

  Values run(const Tensor& x) const {
    const Tensor rough = population.mean_of(sum(x, all_but_channels(x)));
    const Tensor moments = population.mean_of(Columns(x, rough).moments({}));
    if (x.dtype() == kFloat32 && !all_finite(moments)) return run(x.to(kFloat64));  // they may fit there
    return {rough + moments[1], relu(moments[0] - square(moments[1]))};
  }
  Values batch(const BatchStep& step) const {
    const Values of_all = dispatch(*this, step.folded(0, 1));
    return {step.unfolded(of_all[0], 0), step.unfolded(of_all[1], 0)};
  }
  auto attributes() const { return std::tie(population.count); }
};

/// `inverse` is 1 over the deviation. In training, it and the mean are x's own, and the derivatives allow for that.
struct BatchNorm {
  static constexpr kinds::Fused kind{"batch_norm"};
  static constexpr size_t kValueCount = 1;
  BatchNormStep options;
  Population population;

  static Tensor run(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& mean,
                    const Tensor& inverse) {
    return Columns(x, mean).affine(scale * inverse, row_major(shift));
  }
  void backward(ReverseStep& step) const {
    const Columns columns(step.input(0), step.input(3));
    const Tensor inverse = step.input(4);
    const Tensor upstream = Columns::laid_out(step.grad());
    const Tensor sums = columns.moments(upstream);
    step.give(1, sums[0] * inverse);
    step.give(2, sums[1]);
    if (!step.needs(0)) return;
    const Tensor direct = step.input(1) * inverse;
    if (!options.training) return step.give(0, upstream * over_channels(direct, upstream));
    // dx = (g − mean(g) − u · mean(g u)) · scale / deviation.
    const Tensor means = (population.is_divided ? gradient_over_ranks(sums) : sums) / -population.count;
    step.give(0, columns.affine(means[0] * inverse * inverse * direct, means[1] * direct, upstream, direct));
  }
  Tensor composed(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& mean,
                  const Tensor& inverse) const {
    const Tensor unit = options.training ? population.standardized(x, options.eps)
                                         : (x - over_channels(mean, x)) * over_channels(inverse, x);
    return unit * over_channels(scale, x) + over_channels(shift, x);
  }
  auto attributes() const { return std::tie(options.training, options.eps); }
};

/// The residuals are the mean and 1 over the deviation, for each channel of each example.
struct GroupNorm {
  static constexpr kinds::Fused kind{"group_norm"};
  static constexpr size_t kValueCount = 3;
  int64_t groups;
  double eps;

  /// From each channel's sums to the mean of its group.
  Tensor group_means(const Tensor& sums, const Tensor& x) const {
    const Tensor parts = sums.unflatten(-1, {groups, x.size(1) / groups});
    return row_major((sum(parts, -1, true) / (x.shape().without(0).numel() / groups)).expand(parts.shape()))
        .flatten(-2);
  }
  std::array<Tensor, 3> run(const Tensor& x, const Tensor& scale, const Tensor& shift) const {
    const Tensor values = Columns::laid_out(x);
    const Tensor rough =
        group_means(sum(values.reshape({x.size(0), x.size(1), x.shape().part(2, x.dim()).numel()}), 2), x);
    const Tensor moments = group_means(Columns(values, rough).moments({}), x);
    if (x.dtype() == kFloat32 && !all_finite(moments)) {  // they may fit in float64
      const auto wide = run(x.to(kFloat64), scale.to(kFloat64), shift.to(kFloat64));
      return {wide[0].to(kFloat32), wide[1].to(kFloat32), wide[2].to(kFloat32)};
    }
    Tensor mean = rough + moments[1];
    Tensor inverse = rsqrt(relu(moments[0] - square(moments[1])) + eps);
    return {Columns(values, mean).affine(row_major(inverse * scale), row_major(shift.expand(mean.shape()))),
            std::move(mean), std::move(inverse)};
  }
  void backward(ReverseStep& step) const {
    const Columns columns(step.input(0), step.value(1));
    const Tensor inverse = step.value(2);
    const Tensor upstream = Columns::laid_out(step.grad());
    const Tensor sums = columns.moments(upstream);
    step.give(1, sum(sums[0] * inverse, 0));
    step.give(2, sum(sums[1], 0));
    if (!step.needs(0)) return;
    const Tensor terms = -group_means(sums * step.input(1), upstream) * inverse;
    step.give(0, columns.affine(row_major(terms[0] * inverse * inverse), row_major(terms[1]), upstream,
                                row_major(inverse * step.input(1))));
  }
  Tensor composed(const Tensor& x, const Tensor& scale, const Tensor& shift) const {
    const int64_t size = x.shape().without(0).numel() / groups;
    const Tensor unit = layer_norm(x.reshape({x.size(0), groups, size}), size, {}, {}, eps).reshape(x.shape());
    return unit * over_channels(scale, x) + over_channels(shift, x);
  }
  Values batch(const BatchStep& step) const {
    if (step.is_mapped[1] + step.is_mapped[2] != 0) return {};
    return {step.unfolded(dispatch(*this, step.folded(0, 0), step.inputs[1], step.inputs[2]), 0)};
  }
  auto attributes() const { return std::tie(groups, eps); }
};

/// x with its channels last in memory. If that takes a copy, forward and backward share it.
Tensor with_channels_last(const Tensor& x) {
  const Shape order = order_with_last(x.dim(), 1);
  if (x.dim() == 2 || x.strides() == strides_in_order(x.shape(), order)) return x;
  return x.permute(order).contiguous().permute(order_with_last(x.dim() - 1, x.dim() - 2).inserted(1, x.dim() - 1));
}

Tensor normalize_last_axes(const char* name, const LayerNorm& op, const Input& x, const Shape& normalized_shape,
                           const Tensor& weight, const Tensor& bias) {
  const OpScope scope(name, x.where);
  const int64_t first = x.dim() - normalized_shape.size();
  require(!normalized_shape.empty() && first >= 0 && x.shape().part(first, x.dim()) == normalized_shape,
          "an input of shape {} does not end in {}", x.shape(), normalized_shape);
  const Tensor scale = checked_or(weight, 1, x, normalized_shape);
  const Tensor shift = checked_or(bias, 0, x, normalized_shape);
  if (normalized_shape.size() == 1) return dispatch(op, x.contiguous(), scale, shift);
  return dispatch(op, x.flatten(first).contiguous(), scale.flatten(), shift.flatten()).reshape(x.shape());
}

}  // namespace

Tensor layer_norm(const Input& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias, double eps) {
  return normalize_last_axes("layer_norm", {eps, true}, x, normalized_shape, weight, bias);
}

Tensor rms_norm(const Input& x, const Shape& normalized_shape, const Tensor& weight, std::optional<double> eps) {
  const double own = x.defined() && x.dtype() == kFloat64 ? DBL_EPSILON : FLT_EPSILON;
  return normalize_last_axes("rms_norm", {eps.value_or(own), false}, x, normalized_shape, weight, {});
}

Tensor group_norm(const Input& x, Integer groups, const Tensor& weight, const Tensor& bias, double eps) {
  const OpScope scope("group_norm", x.where);
  require(x.dim() >= 2 && groups > 0 && x.size(1) % groups == 0, "the channels of {} do not split into {} groups",
          x.shape(), groups);
  const Tensor scale = checked_or(weight, 1, x, {x.size(1)});
  const Tensor shift = checked_or(bias, 0, x, {x.size(1)});
  const GroupNorm op{groups, eps};
  return x.numel() == 0 ? op.composed(x, scale, shift) : dispatch(op, with_channels_last(x), scale, shift);
}

Tensor instance_norm(const Input& x, const Tensor& weight, const Tensor& bias, double eps) {
  const OpScope scope("instance_norm", x.where);
  require(x.dim() > 2 && x.shape().part(2, x.dim()).numel() != 1,
          "needs more than one value in each channel of [batch, channels, ...], and got {}", x.shape());
  return group_norm(x, std::max<int64_t>(x.size(1), 1), weight, bias, eps);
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
  Tensor centre = checked_or(running_mean, 0, x, channels).detach().clone();
  Tensor variance = checked_or(running_var, 1, x, channels).detach();
  const Tensor values = with_channels_last(x);
  const Population population(x, options.training && (is_sharded(x) || is_sharded(running_mean)));
  if (const double count = population.count; options.training && count > 0) {
    require(count > 1,
            "needs more than one value for each channel in training, and got {}; call eval(), or use drop_last",
            x.shape());
    const Values statistics = dispatch(BatchStatistics{population}, values);
    centre = statistics[0].to(x.dtype());
    variance = statistics[1];
    if (running_mean.defined() && !is_recomputing()) {
      running_mean.detach() += options.momentum * (centre - running_mean.detach());
      running_var.detach() += options.momentum * (variance * (count / (count - 1)) - running_var.detach());
    }
  }
  const Tensor inverse = rsqrt(variance + options.eps).to(x.dtype());
  Tensor result = dispatch(BatchNorm{options, population}, values, scale, shift, centre, inverse);
  result.impl().sharded |= is_sharded(running_mean);
  return result;
}

}  // namespace backtape
