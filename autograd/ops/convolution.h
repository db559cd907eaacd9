#pragma once

// Convolution of [batch, channels, ...] along one, two or three axes. The batch is optional.

#include <backtape/autograd/ops/joining.h>
#include <backtape/autograd/ops/spatial_size.h>

namespace backtape {

/// How the kernel moves, and how many groups of channels it keeps apart.
struct ConvOptions {
  SpatialSize stride = 1;
  Padding padding = 0;
  SpatialSize dilation = 1;
  int64_t groups = 1;
  PadMode padding_mode = PadMode::Zeros;
};

/// Cross-correlates x with weight[out, in / groups, kernel...], plus bias[out].
Tensor conv1d(const Input& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});
Tensor conv2d(const Input& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});
Tensor conv3d(const Input& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});

/// Those of the convolution that is transposed.
struct ConvTransposeOptions {
  SpatialSize stride = 1;
  SpatialSize padding = 0;
  SpatialSize output_padding = 0;  ///< Further results at the end of each axis, where a stride leaves the size open.
  int64_t groups = 1;
  SpatialSize dilation = 1;
};

/// The gradient of a convolution by its input, for weight[in, out / groups, kernel...], plus bias[out].
Tensor conv_transpose1d(const Input& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeOptions& options = {});
Tensor conv_transpose2d(const Input& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeOptions& options = {});
Tensor conv_transpose3d(const Input& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeOptions& options = {});

}  // namespace backtape
