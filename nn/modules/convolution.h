#pragma once

// Convolution and pooling, as layers.

#include <backtape/autograd/ops/convolution.h>
#include <backtape/autograd/ops/pooling.h>
#include <backtape/nn/modules/basic.h>

namespace backtape::nn {

/// ConvOptions, and whether there is a bias.
struct ConvLayerOptions {
  Size2 stride = 1;
  Size2 padding = 0;
  Size2 dilation = 1;
  int64_t groups = 1;
  bool bias = true;
};

/// The base of Conv1d and Conv2d, which own the weights for the ops of those names.
template <class Self, int kAxes>
class Conv : public BuiltInLayer<Self> {
 public:
  BACKTAPE_OUT_OF_LINE Conv(int64_t in_channels, int64_t out_channels, Size2 kernel,
                            const ConvLayerOptions& options = {})
      : BuiltInLayer<Self>(in_channels, out_channels, kernel, options),
        weight(this->add_parameter("weight", first_weight(in_channels, out_channels, kernel, options.groups))),
        bias(this->add_parameter(
            "bias", options.bias ? default_weight({out_channels}, weight.numel() / out_channels) : Tensor())),
        options_{options.stride, options.padding, options.dilation, options.groups} {}
  BACKTAPE_LAYER_BASE(Conv)

  Tensor forward(const Tensor& x) const { return (kAxes == 1 ? conv1d : conv2d)(x, weight, bias, options_); }

  Tensor& weight;  ///< [out, in / groups, kernel...]
  Tensor& bias;

 private:
  static Tensor first_weight(int64_t in, int64_t out, Size2 kernel, int64_t groups) {
    require(groups > 0 && in % groups == 0 && out % groups == 0, "Conv: {} and {} channels do not split into {} groups",
            in, out, groups);
    const Shape shape =
        kAxes == 1 ? Shape(out, in / groups, kernel.across) : Shape(out, in / groups, kernel.down, kernel.across);
    return default_weight(shape, shape.without(0).numel());
  }
  std::string settings() const override {
    return fmt::format("{}, {}, {}", weight.size(1) * options_.groups, weight.size(0),
                       weight.shape().part(2, weight.dim()));
  }

  ConvOptions options_;
};

/// The base of the pooling layers, which apply the ops of their names.
template <class Self, class Size, Tensor (*kPool)(const Input&, Size, const PoolOptions&)>
class Pool : public BuiltInLayer<Self> {
 public:
  BACKTAPE_OUT_OF_LINE explicit Pool(Size kernel, const PoolOptions& options = {})
      : BuiltInLayer<Self>(kernel, options), kernel_(kernel), options_(options) {}
  BACKTAPE_LAYER_BASE(Pool)
  Tensor forward(const Tensor& x) const { return kPool(x, kernel_, options_); }

 private:
  Size kernel_;
  PoolOptions options_;
};

// clang-format off
struct Conv1d : Conv<Conv1d, 1> { using Conv::Conv; };
struct Conv2d : Conv<Conv2d, 2> { using Conv::Conv; };
struct MaxPool1d : Pool<MaxPool1d, int64_t, max_pool1d> { using Pool::Pool; };
struct MaxPool2d : Pool<MaxPool2d, Size2, max_pool2d> { using Pool::Pool; };
struct AvgPool1d : Pool<AvgPool1d, int64_t, avg_pool1d> { using Pool::Pool; };
struct AvgPool2d : Pool<AvgPool2d, Size2, avg_pool2d> { using Pool::Pool; };
// clang-format on

}  // namespace backtape::nn
