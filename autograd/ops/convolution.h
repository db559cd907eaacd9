#pragma once

#include <backtape/autograd/ops/size2.h>

namespace backtape {

/// How the kernel moves, and how many groups of channels it keeps apart.
struct ConvOptions {
  Size2 stride = 1;
  Size2 padding = 0;  ///< Zeros on each side.
  Size2 dilation = 1;
  int64_t groups = 1;
};

/// Cross-correlates x[batch, in, height, width] with weight[out, in / groups, down, across], plus bias[out].
Tensor conv2d(const Input& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});
/// The same along one axis: x[batch, in, length] and weight[out, in / groups, size].
Tensor conv1d(const Input& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});

}  // namespace backtape
