#include <backtape/autograd/ops.h>
#include <backtape/nn/modules/normalization.h>

namespace backtape::nn {

BatchNorm::BatchNorm(int64_t channels, BatchNormOptions options)
    : Layer(channels, options),
      weight(add_parameter("weight", options.affine ? ones({channels}) : Tensor())),
      bias(add_parameter("bias", options.affine ? zeros({channels}) : Tensor())),
      running_mean(add_buffer("running_mean", zeros({channels}))),
      running_var(add_buffer("running_var", ones({channels}))),
      num_batches_tracked(add_buffer("num_batches_tracked", tensor(0))),
      options_(options) {}

Tensor BatchNorm::forward(const Tensor& x) {
  Tensor result =
      batch_norm(x, running_mean, running_var, weight, bias, {is_training(), options_.momentum, options_.eps});
  if (is_training() && !is_recomputing()) num_batches_tracked += 1;
  return result;
}

LayerNorm::LayerNorm(const Shape& normalized_shape, LayerNormOptions options)
    : Layer(normalized_shape, options),
      weight(add_parameter("weight", options.elementwise_affine ? ones(normalized_shape) : Tensor())),
      bias(add_parameter("bias", options.elementwise_affine && options.bias ? zeros(normalized_shape) : Tensor())),
      shape_(normalized_shape),
      eps_(options.eps) {}

Tensor LayerNorm::forward(const Tensor& x) const { return layer_norm(x, shape_, weight, bias, eps_); }

RMSNorm::RMSNorm(const Shape& normalized_shape, RMSNormOptions options)
    : Layer(normalized_shape, options),
      weight(add_parameter("weight", options.elementwise_affine ? ones(normalized_shape) : Tensor())),
      shape_(normalized_shape),
      eps_(options.eps) {}

GroupNorm::GroupNorm(int64_t groups, int64_t channels, GroupNormOptions options)
    : Layer(groups, channels, options),
      weight(add_parameter("weight", options.affine ? ones({channels}) : Tensor())),
      bias(add_parameter("bias", options.affine ? zeros({channels}) : Tensor())),
      groups_(groups),
      channels_(channels),
      eps_(options.eps) {
  require(groups > 0 && channels % groups == 0, "GroupNorm: {} channels do not split into {} groups", channels, groups);
}

Tensor GroupNorm::forward(const Tensor& x) const {
  const OpScope scope("group_norm", {});
  require(x.dim() >= 2 && x.size(1) == channels_, "takes [batch, {}, ...], not {}", channels_, x.shape());
  return group_norm(x, groups_, weight, bias, eps_);
}

template <int kAxes>
InstanceNorm<kAxes>::InstanceNorm(int64_t channels, InstanceNormOptions options)
    : BuiltInLayer<InstanceNorm>(channels, options),
      weight(this->add_parameter("weight", options.affine ? ones({channels}) : Tensor())),
      bias(this->add_parameter("bias", options.affine ? zeros({channels}) : Tensor())),
      running_mean(this->add_buffer("running_mean", options.track_running_stats ? zeros({channels}) : Tensor())),
      running_var(this->add_buffer("running_var", options.track_running_stats ? ones({channels}) : Tensor())),
      num_batches_tracked(this->add_buffer("num_batches_tracked", options.track_running_stats ? tensor(0) : Tensor())),
      channels_(channels),
      options_(options) {}

template <int kAxes>
Tensor InstanceNorm<kAxes>::forward(const Tensor& x) {
  const OpScope scope("instance_norm", {});
  require((x.dim() == kAxes + 1 || x.dim() == kAxes + 2) && x.size(-kAxes - 1) == channels_,
          "takes {} channels with {} further axes, and perhaps a batch, not {}", channels_, kAxes, x.shape());
  if (x.dim() == kAxes + 1) return forward(x.unsqueeze(0)).squeeze(0);
  if (options_.track_running_stats && !this->is_training())
    return batch_norm(x, running_mean, running_var, weight, bias, {.eps = options_.eps});
  Tensor result = instance_norm(x, weight, bias, options_.eps);
  if (options_.track_running_stats && !is_recomputing() && x.numel() > 0) {
    const Tensor values = x.detach().flatten(2);
    running_mean += options_.momentum * (mean(values, {0, 2}) - running_mean);
    running_var += options_.momentum * (mean(var(values, 2), 0) - running_var);
  }
  return result;
}

template class InstanceNorm<1>;
template class InstanceNorm<2>;
template class InstanceNorm<3>;

}  // namespace backtape::nn
