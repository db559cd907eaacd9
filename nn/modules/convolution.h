#pragma once

// Convolution, pooling and resizing, as layers.

#include <backtape/autograd/ops/convolution.h>
#include <backtape/autograd/ops/pooling.h>
#include <backtape/autograd/ops/resampling.h>
#include <backtape/nn/modules/basic.h>

namespace backtape::nn {

/// ConvOptions, and whether there is a bias.
struct ConvLayerOptions {
  SpatialSize stride = 1;
  Padding padding = 0;
  SpatialSize dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  PadMode padding_mode = PadMode::Zeros;

  operator ConvOptions() const { return {stride, padding, dilation, groups, padding_mode}; }
};

/// The same for ConvTransposeOptions.
struct ConvTransposeLayerOptions {
  SpatialSize stride = 1;
  SpatialSize padding = 0;
  SpatialSize output_padding = 0;
  int64_t groups = 1;
  bool bias = true;
  SpatialSize dilation = 1;

  operator ConvTransposeOptions() const { return {stride, padding, output_padding, groups, dilation}; }
};

/// A default weight of [first, second / groups, kernel...].
Tensor default_kernel(int64_t first, int64_t second, SpatialSize kernel, int64_t axes, int64_t groups);

/// The base of the convolutions, which own the weights for the ops of their names.
template <class Self, int kAxes, auto kConvolve, class Options = ConvLayerOptions>
class Conv : public BuiltInLayer<Self> {
  static constexpr bool kIsTransposed = std::same_as<Options, ConvTransposeLayerOptions>;

 public:
  BACKTAPE_OUT_OF_LINE Conv(int64_t in_channels, int64_t out_channels, SpatialSize kernel, const Options& options = {})
      : BuiltInLayer<Self>(in_channels, out_channels, kernel, options),
        weight(this->add_parameter(
            "weight", default_kernel(kIsTransposed ? in_channels : out_channels,
                                     kIsTransposed ? out_channels : in_channels, kernel, kAxes, options.groups))),
        bias(this->add_parameter(
            "bias", options.bias ? default_weight({out_channels}, weight.numel() / weight.size(0)) : Tensor())),
        options_(options) {}
  BACKTAPE_LAYER_BASE(Conv)

  Tensor forward(const Tensor& x) const { return kConvolve(x, weight, bias, options_); }

  Tensor& weight;  ///< [out, in / groups, kernel...], or [in, out / groups, kernel...] if it is transposed.
  Tensor& bias;

 private:
  std::string settings() const override {
    const int64_t channels[] = {weight.size(0), weight.size(1) * options_.groups};
    return fmt::format("{}, {}, {}", channels[kIsTransposed ? 0 : 1], channels[kIsTransposed ? 1 : 0],
                       weight.shape().part(2, weight.dim()));
  }

  Options options_;
};

/// The base of the pooling layers, which apply the ops of their names.
template <class Self, Tensor (*kPool)(const Input&, SpatialSize, const PoolOptions&)>
class Pool : public BuiltInLayer<Self> {
 public:
  BACKTAPE_OUT_OF_LINE explicit Pool(SpatialSize kernel, const PoolOptions& options = {})
      : BuiltInLayer<Self>(kernel, options), kernel_(kernel), options_(options) {}
  BACKTAPE_LAYER_BASE(Pool)
  Tensor forward(const Tensor& x) const { return kPool(x, kernel_, options_); }

 private:
  SpatialSize kernel_;
  PoolOptions options_;
};

/// The base of the layers that apply an op with one setting.
template <class Self, class Setting, auto kResize>
class Resizing : public BuiltInLayer<Self> {
 public:
  BACKTAPE_OUT_OF_LINE explicit Resizing(const Setting& setting) : BuiltInLayer<Self>(setting), setting_(setting) {}
  BACKTAPE_LAYER_BASE(Resizing)
  Tensor forward(const Tensor& x) const { return kResize(x, setting_); }

 private:
  Setting setting_;
};

// clang-format off
struct Conv1d : Conv<Conv1d, 1, conv1d> { using Conv::Conv; };
struct Conv2d : Conv<Conv2d, 2, conv2d> { using Conv::Conv; };
struct Conv3d : Conv<Conv3d, 3, conv3d> { using Conv::Conv; };
struct ConvTranspose1d : Conv<ConvTranspose1d, 1, conv_transpose1d, ConvTransposeLayerOptions> { using Conv::Conv; };
struct ConvTranspose2d : Conv<ConvTranspose2d, 2, conv_transpose2d, ConvTransposeLayerOptions> { using Conv::Conv; };
struct ConvTranspose3d : Conv<ConvTranspose3d, 3, conv_transpose3d, ConvTransposeLayerOptions> { using Conv::Conv; };
struct MaxPool1d : Pool<MaxPool1d, max_pool1d> { using Pool::Pool; };
struct MaxPool2d : Pool<MaxPool2d, max_pool2d> { using Pool::Pool; };
struct MaxPool3d : Pool<MaxPool3d, max_pool3d> { using Pool::Pool; };
struct AvgPool1d : Pool<AvgPool1d, avg_pool1d> { using Pool::Pool; };
struct AvgPool2d : Pool<AvgPool2d, avg_pool2d> { using Pool::Pool; };
struct AvgPool3d : Pool<AvgPool3d, avg_pool3d> { using Pool::Pool; };
struct AdaptiveMaxPool1d : Resizing<AdaptiveMaxPool1d, SpatialSize, adaptive_max_pool1d> { using Resizing::Resizing; };
struct AdaptiveMaxPool2d : Resizing<AdaptiveMaxPool2d, SpatialSize, adaptive_max_pool2d> { using Resizing::Resizing; };
struct AdaptiveMaxPool3d : Resizing<AdaptiveMaxPool3d, SpatialSize, adaptive_max_pool3d> { using Resizing::Resizing; };
struct AdaptiveAvgPool1d : Resizing<AdaptiveAvgPool1d, SpatialSize, adaptive_avg_pool1d> { using Resizing::Resizing; };
struct AdaptiveAvgPool2d : Resizing<AdaptiveAvgPool2d, SpatialSize, adaptive_avg_pool2d> { using Resizing::Resizing; };
struct AdaptiveAvgPool3d : Resizing<AdaptiveAvgPool3d, SpatialSize, adaptive_avg_pool3d> { using Resizing::Resizing; };
struct Upsample : Resizing<Upsample, InterpolateOptions, interpolate> { using Resizing::Resizing; };
struct PixelShuffle : Resizing<PixelShuffle, Integer, pixel_shuffle> { using Resizing::Resizing; };
// clang-format on

}  // namespace backtape::nn
