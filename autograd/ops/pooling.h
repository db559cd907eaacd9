#pragma once

// Pooling of [batch, channels, ...] along one, two or three axes. The batch is optional.

#include <backtape/autograd/ops/spatial_size.h>

namespace backtape {

/// How the window moves.
struct PoolOptions {
  SpatialSize stride{};     ///< By default, the kernel's size.
  SpatialSize padding = 0;  ///< At most half the kernel.
  SpatialSize dilation = 1;
  bool ceil_mode = false;         ///< Keep a last window that overhangs the end.
  bool count_include_pad = true;  ///< An average counts the padding as zeros.
};

/// NaN wins; of equal elements the first gets the gradient. Padding never wins.
Tensor max_pool1d(const Input& x, SpatialSize kernel, const PoolOptions& options = {});
Tensor max_pool2d(const Input& x, SpatialSize kernel, const PoolOptions& options = {});
Tensor max_pool3d(const Input& x, SpatialSize kernel, const PoolOptions& options = {});

/// The mean of each window.
Tensor avg_pool1d(const Input& x, SpatialSize kernel, const PoolOptions& options = {});
Tensor avg_pool2d(const Input& x, SpatialSize kernel, const PoolOptions& options = {});
Tensor avg_pool3d(const Input& x, SpatialSize kernel, const PoolOptions& options = {});

/// These take the result's size, and spread windows over the input that may overlap.
Tensor adaptive_max_pool1d(const Input& x, SpatialSize size);
Tensor adaptive_max_pool2d(const Input& x, SpatialSize size);
Tensor adaptive_max_pool3d(const Input& x, SpatialSize size);
Tensor adaptive_avg_pool1d(const Input& x, SpatialSize size);
Tensor adaptive_avg_pool2d(const Input& x, SpatialSize size);
Tensor adaptive_avg_pool3d(const Input& x, SpatialSize size);

}  // namespace backtape
