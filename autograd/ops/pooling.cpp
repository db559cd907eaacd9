#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/window.h>

#include <bit>

namespace backtape {
namespace {

using namespace detail;

/// The start of one image of a batch.
std::byte* image_at(const Tensor& batch, int64_t index) {
  return data(batch) + index * (batch.nbytes() / batch.size(0));
}

/// The residual numbers each winner's place in its window.
struct MaxPool {
  static constexpr kinds::Other kind{"max_pool", kResiduals};
  kernels::Window w;

  std::array<Tensor, 2> run(const Tensor& x) const {
    const Tensor images = in_order(x, channels_last());
    Tensor result = allocate_images({x.size(0), x.size(1), w.result[0], w.result[1]}, x.dtype());
    Tensor taps = allocate_as(result, x.dtype());
    parallel_for(x.size(0), result.numel() * w.kernel[0] * w.kernel[1], [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        kernels::of(x.dtype()).max_pool(w, image_at(images, i), image_at(result, i), image_at(taps, i));
      }
    });
    return {std::move(result), std::move(taps)};
  }
  void backward(ReverseStep& step) const;
  static Values batch(const BatchStep& step) { return batch_by_folding(step); }
  auto attributes() const { return std::tie(w.image, w.kernel, w.stride, w.padding, w.dilation); }
};

/// Adds each window's value at its winner's place.
struct MaxUnpool {
  static constexpr kinds::Linear kind{"max_unpool", kSecond};
  kernels::Window w;

  Tensor run(const Tensor& values, const Tensor& winners) const {
    const Tensor taps = in_order(winners, channels_last());
    const Tensor terms = in_order(values, channels_last());
    Tensor out = allocate_images({values.size(0), w.channels, w.image[0], w.image[1]}, values.dtype());
    parallel_for(values.size(0), out.numel(), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        kernels::of(out.dtype()).max_pool_gradient(w, image_at(terms, i), image_at(taps, i), image_at(out, i));
      }
    });
    return out;
  }
  void transpose(ReverseStep& step) const {
    const Tensor tap = step.input(1).to(kFloat64);
    const Tensor tap_row = floor(tap / w.kernel[1]);
    const Tensor row = arange(w.result[0]).unsqueeze(1) * w.stride[0] - w.padding[0] + tap_row * w.dilation[0];
    const Tensor column =
        arange(w.result[1]) * w.stride[1] - w.padding[1] + (tap - tap_row * w.kernel[1]) * w.dilation[1];
    const Tensor places = (row * w.image[1] + column).to(kInt64).flatten(2);
    step.give(0, gather(step.grad().flatten(2), 2, places).reshape(tap.shape()));
  }
  static Values batch(const BatchStep& step) { return batch_by_folding(step); }
  auto attributes() const { return std::tie(w.image, w.kernel, w.stride, w.padding, w.dilation); }
};

void MaxPool::backward(ReverseStep& step) const { step.give(0, dispatch(MaxUnpool{w}, step.grad(), step.value(1))); }

Tensor max_pool(const Tensor& x, const kernels::Window& window) { return dispatch(MaxPool{window}, x); }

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
  require_floating(x);
  const auto fitted = [&](Size2 size, int64_t down_in_1d) {
    return spatial == 2 ? size : Size2(down_in_1d, size.across);
  };
  return as_image_batch(x, spatial, [&](const Tensor& images) {
    const kernels::Window w = window_over(images.shape(), fitted(kernel, 1), fitted(options.stride.value_or(kernel), 1),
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
