#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// Normalizes over x's last axes, which have the given shape, as the optional weight and bias do.
Tensor layer_norm(const Input& x, const Shape& normalized_shape, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

/// Divides by the root of the mean square over those axes. By default, eps is the type's own.
Tensor rms_norm(const Input& x, const Shape& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {});

/// Normalizes each example of x[batch, channels, ...] over each group of its channels, or over each channel. The weight
/// and the bias have an element for each channel.
Tensor group_norm(const Input& x, Integer groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);
Tensor instance_norm(const Input& x, const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-5);

/// The mode and settings of one `batch_norm` call.
struct BatchNormStep {
  bool training = false;  ///< Use the batch's statistics, and move the running ones toward them.
  double momentum = 0.1;
  double eps = 1e-5;
};

/// Normalizes each channel of x[batch, channels, ...]. In training, the running statistics are optional.
Tensor batch_norm(const Input& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight = {},
                  const Tensor& bias = {}, BatchNormStep options = {});

}  // namespace backtape
