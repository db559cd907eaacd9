#pragma once

#include <backtape/nn/layer.h>

namespace backtape::nn {

/// `momentum` is each batch's share in the running statistics.
struct BatchNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  bool affine = true;  ///< Learn a weight and a bias.
};

/// For [batch, channels, ...] of any rank. It keeps running statistics for evaluation mode.
class BatchNorm : public BuiltInLayer<BatchNorm> {
 public:
  explicit BatchNorm(int64_t channels, BatchNormOptions options = {});
  Tensor forward(const Tensor& x);

  Tensor& weight;
  Tensor& bias;
  Tensor& running_mean;
  Tensor& running_var;
  Tensor& num_batches_tracked;

 private:
  std::string settings() const override { return std::to_string(running_mean.numel()); }

  BatchNormOptions options_;
};
/// PyTorch's names for it.
using BatchNorm1d = BatchNorm;
using BatchNorm2d = BatchNorm;

/// Without `elementwise_affine` there is neither a weight nor a bias.
struct LayerNormOptions {
  double eps = 1e-5;
  bool elementwise_affine = true;
  bool bias = true;
};

/// Normalizes over the last axes, which have the given size or shape.
class LayerNorm : public BuiltInLayer<LayerNorm> {
 public:
  explicit LayerNorm(const Shape& normalized_shape, LayerNormOptions options = {});
  Tensor forward(const Tensor& x) const;

  Tensor& weight;
  Tensor& bias;

 private:
  std::string settings() const override { return to_string(shape_); }

  Shape shape_;
  double eps_;
};

}  // namespace backtape::nn
