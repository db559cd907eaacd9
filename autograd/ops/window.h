#pragma once

// What convolution and pooling share. Images are [batch, channels, height, width] to users, and have
// their channels last in memory inside these ops and in their results.

#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/size2.h>

namespace backtape::detail {

/// Checks that the window fits the images, and works out the result's size.
kernels::Window window_over(const Shape& images, Size2 kernel, Size2 stride, Size2 padding, Size2 dilation);

inline Shape channels_last() { return {0, 2, 3, 1}; }
Tensor allocate_images(const Shape& shape, DType type);

/// Runs an op on batches of images, for an input with `spatial` axes after its channels and perhaps no batch.
template <class Op>
Tensor as_image_batch(const Tensor& x, int64_t spatial, const Op& op) {
  require(x.dim() == spatial + 1 || x.dim() == spatial + 2,
          "takes [batch, channels, {}], with or without the batch, not {}", spatial == 1 ? "length" : "height, width",
          x.shape());
  if (x.dim() == spatial + 1) return as_image_batch(x.unsqueeze(0), spatial, op).squeeze(0);
  return spatial == 2 ? op(x) : op(x.unsqueeze(2)).squeeze(2);
}

}  // namespace backtape::detail
