#pragma once

// What convolution and pooling share. Images are [batch, channels, ...] to users, with one to three further axes, and
// have their channels last in memory inside these ops and in their results.

#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/spatial_size.h>

namespace backtape::detail {

/// A window that slides over images. Each list has an item for each of their further axes.
struct SlidingWindow {
  /// Checks that it fits. With `ceil_mode`, a last window may overhang the padding.
  SlidingWindow(const Shape& images, const Shape& kernel_size, SpatialSize strides, SpatialSize paddings,
                SpatialSize dilations, bool ceil_mode = false);

  int64_t axes() const { return image.size(); }
  int64_t span(int64_t axis) const { return (kernel[axis] - 1) * dilation[axis] + 1; }
  auto attributes() const { return std::tie(kernel, stride, padding, dilation, image, result, rounds_up); }

  Shape image, kernel, stride, padding, dilation, result;
  bool rounds_up;
};

Shape sizes_along(SpatialSize size, int64_t axes);
SpatialSize spatial_size_of(const Shape& sizes);
inline Shape images_of_size(int64_t count, int64_t channels, const Shape& size) {
  return size.inserted(0, channels).inserted(0, count);
}

inline Shape channels_last(int64_t rank) { return order_with_last(rank, 1); }
Tensor allocate_images(const Shape& shape, DType type);

/// A depthwise convolution of images of the given shape, or its transpose.
Tensor convolve_by_channel(const Tensor& x, const Tensor& weight, const Shape& images, const SlidingWindow& window,
                           bool is_transposed);

/// `pad`'s amounts, from those for each axis.
pool::Vector<int64_t> pad_amounts(const Shape& before, const Shape& after);

/// Runs an op on batches of images, for an input with `spatial` axes after its channels and perhaps no batch.
template <class Op>
Tensor as_image_batch(const Tensor& x, int64_t spatial, const Op& op) {
  constexpr const char* kAxes[] = {"length", "height, width", "depth, height, width"};
  require(x.dim() == spatial + 1 || x.dim() == spatial + 2,
          "takes [batch, channels, {}], with or without the batch, not {}", kAxes[spatial - 1], x.shape());
  return x.dim() == spatial + 1 ? op(x.unsqueeze(0)).squeeze(0) : op(x);
}

}  // namespace backtape::detail
