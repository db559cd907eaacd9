#pragma once

// Convolution by 3 × 3 with stride 1 in float32, with 16 products for each 2 × 2 results in place of 36. Larger patches
// would spare more, but only with these does each result depend on its own window alone, so that zeros stay exact and
// an outlier spoils no neighbour. Results depend neither on the threads nor, but for the weight's gradient, on the rest
// of the batch.

#include <cstdint>

namespace backtape::kernels {

/// Gapless images with their channels last.
struct Images {
  float* data;
  std::int64_t count, height, width, channels;
};

/// Weight [down, across, in, out] lies at `data` plus these steps.
struct Taps {
  float* data;
  std::int64_t tap_step, in_step, out_step;
};

/// Whether it is quicker than the direct product. The batch has no say.
bool suits_winograd(std::int64_t in_channels, std::int64_t out_channels, std::int64_t height, std::int64_t width);

// The padding follows from the sizes. Both return false if some result is not finite: an infinity may then have become
// NaN.

bool winograd_convolve(const Images& x, const Taps& weight, const float* bias, const Images& result);
/// The result is gapless, as [down, across, in, out].
bool winograd_weight_gradient(const Images& x, const Images& grad, float* result);

}  // namespace backtape::kernels
