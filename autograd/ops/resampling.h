#pragma once

#include <backtape/autograd/ops/spatial_size.h>

namespace backtape {

/// The linear modes are for one, two and three axes.
enum class Interpolation : std::uint8_t { Nearest, Linear, Bilinear, Trilinear };

/// Give either the result's size or its ratio to the input's.
struct InterpolateOptions {
  SpatialSize size{};
  PerAxis<double> scale_factor{};
  Interpolation mode = Interpolation::Nearest;
  bool align_corners = false;  ///< The centres of the corner pixels stay in place, not their outer edges.
};

/// Resizes [batch, channels, ...] along its further axes. Only the nearest mode takes integers.
Tensor interpolate(const Input& x, const InterpolateOptions& options);

}  // namespace backtape
