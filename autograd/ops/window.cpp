#include <backtape/autograd/ops/window.h>

namespace backtape::detail {

kernels::Window window_over(const Shape& images, Size2 kernel, Size2 stride, Size2 padding, Size2 dilation) {
  kernels::Window window{images[1],
                         {images[2], images[3]},
                         {},
                         {kernel.down, kernel.across},
                         {stride.down, stride.across},
                         {padding.down, padding.across},
                         {dilation.down, dilation.across}};
  constexpr int64_t kLargest = int64_t{1} << 30;
  for (const int axis : {0, 1}) {
    for (const int64_t size :
         {window.kernel[axis], window.stride[axis], window.dilation[axis], window.padding[axis] + 1}) {
      require(size >= 1 && size <= kLargest,
              "kernel size, stride and dilation must be positive, and padding not negative, for {}", images);
    }
    const int64_t span = (window.kernel[axis] - 1) * window.dilation[axis] + 1;
    const int64_t room = window.image[axis] + 2 * window.padding[axis];
    require(span <= room && window.image[axis] > 0 && window.channels > 0,
            "a window that spans {} does not fit the input {}, padded to {}", span, images, room);
    window.result[axis] = (room - span) / window.stride[axis] + 1;
  }
  return window;
}

Tensor allocate_images(const Shape& shape, DType type) {
  return allocate(shape, strides_in_order(shape, channels_last()), type);
}

}  // namespace backtape::detail
