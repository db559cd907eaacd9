#pragma once

// Pooling over [batch, channels, height, width], or [batch, channels, length]. The batch is optional.

#include <backtape/autograd/ops/size2.h>

#include <optional>

namespace backtape {

/// How the window moves.
struct PoolOptions {
  std::optional<Size2> stride{};  ///< By default, the kernel's size.
  Size2 padding = 0;              ///< At most half the kernel.
  Size2 dilation = 1;
};

/// NaN wins; of equal elements the first gets the gradient. Padding never wins.
Tensor max_pool2d(const Input& x, Size2 kernel, const PoolOptions& options = {});
Tensor max_pool1d(const Input& x, int64_t kernel, const PoolOptions& options = {});

/// Padding counts as zeros.
Tensor avg_pool2d(const Input& x, Size2 kernel, const PoolOptions& options = {});
Tensor avg_pool1d(const Input& x, int64_t kernel, const PoolOptions& options = {});

}  // namespace backtape
