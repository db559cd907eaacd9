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

}  // namespace backtape::nn
