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
using BatchNorm3d = BatchNorm;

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

/// By default, eps is that of the input's type.
struct RMSNormOptions {
  std::optional<double> eps{};
  bool elementwise_affine = true;
};

/// Divides by the root of the mean square over the last axes.
class RMSNorm : public BuiltInLayer<RMSNorm> {
 public:
  explicit RMSNorm(const Shape& normalized_shape, RMSNormOptions options = {});
  Tensor forward(const Tensor& x) const { return x.rms_norm(shape_, weight, eps_); }

  Tensor& weight;

 private:
  std::string settings() const override { return to_string(shape_); }

  Shape shape_;
  std::optional<double> eps_;
};

/// With `affine` there are a weight and a bias for each channel.
struct GroupNormOptions {
  double eps = 1e-5;
  bool affine = true;
};

/// Normalizes each example of [batch, channels, ...] over each group of its channels.
class GroupNorm : public BuiltInLayer<GroupNorm> {
 public:
  GroupNorm(int64_t groups, int64_t channels, GroupNormOptions options = {});
  Tensor forward(const Tensor& x) const;

  Tensor& weight;
  Tensor& bias;

 private:
  std::string settings() const override { return fmt::format("{}, {}", groups_, channels_); }

  int64_t groups_;
  int64_t channels_;
  double eps_;
};

/// Unlike batch norm, it has no state by default.
struct InstanceNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  bool affine = false;
  bool track_running_stats = false;  ///< Evaluation then uses those.
};

/// Normalizes each channel of each example, over `axes` further axes. The batch is optional.
template <int kAxes>
class InstanceNorm : public BuiltInLayer<InstanceNorm<kAxes>> {
 public:
  explicit InstanceNorm(int64_t channels, InstanceNormOptions options = {});
  Tensor forward(const Tensor& x);

  Tensor& weight;
  Tensor& bias;
  Tensor& running_mean;
  Tensor& running_var;
  Tensor& num_batches_tracked;

 private:
  std::string settings() const override { return std::to_string(channels_); }

  int64_t channels_;
  InstanceNormOptions options_;
};
using InstanceNorm1d = InstanceNorm<1>;
using InstanceNorm2d = InstanceNorm<2>;
using InstanceNorm3d = InstanceNorm<3>;

}  // namespace backtape::nn
