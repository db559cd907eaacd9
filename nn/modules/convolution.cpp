#include <backtape/nn/modules/convolution.h>

namespace backtape::nn {

Tensor default_kernel(int64_t first, int64_t second, SpatialSize kernel, int64_t axes, int64_t groups) {
  require(groups > 0 && first % groups == 0 && second % groups == 0,
          "Conv: {} and {} channels do not split into {} groups", second, first, groups);
  Shape shape = {first, second / groups};
  for (int64_t axis = 0; axis < axes; ++axis) shape.push_back(kernel.at(axis, axes));
  return default_weight(shape, shape.without(0).numel());
}

}  // namespace backtape::nn
