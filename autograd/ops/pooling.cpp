#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

#include <bit>

namespace backtape {
namespace {

/// The start of one image of a batch.
std::byte* image_at(const Tensor& batch, int64_t index) {
  return detail::data(batch) + index * (batch.nbytes() / batch.size(0));
}

/// The gradient as a sum at the winners' places, which can be differentiated again.
Tensor scatter_to_winners(const Tensor& grad, const Tensor& taps, const kernels::Window& w) {
  const Tensor tap = taps.to(kFloat64);
  const Tensor tap_row = floor(tap / w.kernel[1]);
  const Tensor row = arange(w.result[0]).unsqueeze(1) * w.stride[0] - w.padding[0] + tap_row * w.dilation[0];
  const Tensor column =
      arange(w.result[1]) * w.stride[1] - w.padding[1] + (tap - tap_row * w.kernel[1]) * w.dilation[1];
  const Tensor flat = zeros({grad.size(0), w.channels, w.image[0] * w.image[1]}, grad.dtype());
  return scatter_add(flat, 2, (row * w.image[1] + column).to(kInt64).flatten(2), grad.flatten(2))
      .reshape({grad.size(0), w.channels, w.image[0], w.image[1]});
}

Tensor max_pool_gradient(const Tensor& grad, const Tensor& taps, const kernels::Window& window) {
  if (is_grad_enabled()) return scatter_to_winners(grad, taps, window);
  const Tensor upstream = detail::in_order(grad, detail::channels_last());
  Tensor out = detail::allocate_images({grad.size(0), window.channels, window.image[0], window.image[1]}, grad.dtype());
  kernels::parallel_for(grad.size(0), out.numel(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      kernels::of(grad.dtype()).max_pool_gradient(window, image_at(upstream, i), image_at(taps, i), image_at(out, i));
    }
  });
  return out;
}

Tensor max_pool(const Tensor& x, const kernels::Window& window) {
  const Tensor images = detail::in_order(x, detail::channels_last());
  Tensor result = detail::allocate_images({x.size(0), x.size(1), window.result[0], window.result[1]}, x.dtype());
  const Tensor taps = detail::allocate_as(result, x.dtype());
  kernels::parallel_for(
      x.size(0), result.numel() * window.kernel[0] * window.kernel[1], [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          kernels::of(x.dtype()).max_pool(window, image_at(images, i), image_at(result, i), image_at(taps, i));
        }
      });
  return detail::record_builtin("max_pool", std::move(result), wrt(x, [window, taps = save(taps)](const Tensor& grad) {
                                  return max_pool_gradient(grad, *taps, window);
                                }));
}

Tensor avg_pool(const Tensor& x, const kernels::Window& w) {
  // Multiplying by a power of two is exact, and this one keeps the sums from overflowing.
  const auto taps = static_cast<std::uint64_t>(w.kernel[0] * w.kernel[1]);
  const double weight = 1 / static_cast<double>(std::bit_ceil(taps));
  const Tensor sums =
      conv2d(x, full({w.channels, 1, w.kernel[0], w.kernel[1]}, weight, x.dtype()), {},
             {{w.stride[0], w.stride[1]}, {w.padding[0], w.padding[1]}, {w.dilation[0], w.dilation[1]}, w.channels});
  return std::has_single_bit(taps) ? sums : sums / (weight * static_cast<double>(taps));
}

Tensor pool_with(Tensor (*op)(const Tensor&, const kernels::Window&), const char* name, const Input& x, int64_t spatial,
                 Size2 kernel, const PoolOptions& options) {
  const OpScope scope(name, x.where);
  detail::require_floating(x);
  const auto fitted = [&](Size2 size, int64_t down_in_1d) {
    return spatial == 2 ? size : Size2(down_in_1d, size.across);
  };
  return detail::as_image_batch(x, spatial, [&](const Tensor& images) {
    const kernels::Window w =
        detail::window_over(images.shape(), fitted(kernel, 1), fitted(options.stride.value_or(kernel), 1),
                            fitted(options.padding, 0), fitted(options.dilation, 1));
    for (const int axis : {0, 1}) {
      require(2 * w.padding[axis] <= w.kernel[axis] && (w.padding[axis] == 0 || w.dilation[axis] <= w.image[axis]),
              "with a padding of {}, a window could miss the input {}", w.padding[axis], x.shape());
    }
    return op(images, w);
  });
}

}  // namespace

Tensor max_pool2d(const Input& x, Size2 kernel, const PoolOptions& options) {
  return pool_with(max_pool, "max_pool2d", x, 2, kernel, options);
}
Tensor max_pool1d(const Input& x, int64_t kernel, const PoolOptions& options) {
  return pool_with(max_pool, "max_pool1d", x, 1, kernel, options);
}
Tensor avg_pool2d(const Input& x, Size2 kernel, const PoolOptions& options) {
  return pool_with(avg_pool, "avg_pool2d", x, 2, kernel, options);
}
Tensor avg_pool1d(const Input& x, int64_t kernel, const PoolOptions& options) {
  return pool_with(avg_pool, "avg_pool1d", x, 1, kernel, options);
}

}  // namespace backtape
