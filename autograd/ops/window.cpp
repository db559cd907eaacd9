#include <backtape/autograd/ops/window.h>

namespace backtape::detail {

Shape sizes_along(SpatialSize size, int64_t axes) {
  constexpr int64_t kLargest = int64_t{1} << 30;
  Shape sizes;
  for (int64_t axis = 0; axis < axes; ++axis) {
    sizes.push_back(size.at(axis, axes));
    require(sizes.back() >= 0 && sizes.back() <= kLargest,
            "a size, stride, padding or dilation must be from 0 to {}, not {}", kLargest, sizes);
  }
  return sizes;
}

SpatialSize spatial_size_of(const Shape& sizes) {
  return sizes.size() == 1   ? SpatialSize(sizes[0])
         : sizes.size() == 2 ? SpatialSize(sizes[0], sizes[1])
                             : SpatialSize(sizes[0], sizes[1], sizes[2]);
}

SlidingWindow::SlidingWindow(const Shape& images, const Shape& kernel_size, SpatialSize strides, SpatialSize paddings,
                             SpatialSize dilations, bool ceil_mode)
    : image(images.part(2, images.size())),
      kernel(kernel_size),
      stride(sizes_along(strides, axes())),
      padding(sizes_along(paddings, axes())),
      dilation(sizes_along(dilations, axes())),
      rounds_up(ceil_mode) {
  for (int64_t axis = 0; axis < axes(); ++axis) {
    require(kernel[axis] > 0 && stride[axis] > 0 && dilation[axis] > 0,
            "kernel size, stride and dilation must be positive, for {}", images);
    const int64_t room = image[axis] + 2 * padding[axis];
    const int64_t slack = room - span(axis) + (ceil_mode ? stride[axis] - 1 : 0);
    require(slack >= 0 && image[axis] > 0 && images[1] > 0,
            "a window that spans {} does not fit the input {}, padded to {}", span(axis), images, room);
    const int64_t moves = slack / stride[axis];
    // No window of a pool starts in the padding at the end.
    result.push_back(ceil_mode && moves * stride[axis] >= image[axis] + padding[axis] ? moves : moves + 1);
  }
}

Tensor allocate_images(const Shape& shape, DType type) {
  return allocate(shape, strides_in_order(shape, channels_last(shape.size())), type);
}

pool::Vector<int64_t> pad_amounts(const Shape& before, const Shape& after) {
  pool::Vector<int64_t> amounts;
  for (int64_t axis = before.size(); axis-- > 0;) amounts.insert(amounts.end(), {before[axis], after[axis]});
  return amounts;
}

}  // namespace backtape::detail
