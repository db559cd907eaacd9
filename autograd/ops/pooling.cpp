#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/resample.h>
#include <backtape/autograd/ops/window.h>

#include <bit>

namespace backtape {
namespace {

using namespace detail;

/// The start of one image of a batch.
std::byte* image_at(const Tensor& batch, int64_t index) {
  return data(batch) + index * (batch.nbytes() / batch.size(0));
}

kernels::Window for_kernels(const SlidingWindow& w, int64_t channels) {
  kernels::Window window{channels, {}};
  for (int64_t i = 0; i < w.axes(); ++i)
    window.axes[3 - w.axes() + i] = {w.image[i], w.result[i], w.kernel[i], w.stride[i], w.padding[i], w.dilation[i]};
  return window;
}

/// Values for the positions along one of the window's axes, in a shape that broadcasts to the images.
Tensor along_axis(const Tensor& values, const SlidingWindow& w, int64_t axis) {
  return values.reshape(Shape::filled(w.axes(), 1).with(axis, -1));
}

/// The residual numbers each winner's place in its window.
struct MaxPool {
  static constexpr kinds::Other kind{"max_pool", kResiduals};
  SlidingWindow w;

  std::array<Tensor, 2> run(const Tensor& x) const {
    const Tensor images = in_order(x, channels_last(x.dim()));
    Tensor result = allocate_images(images_of_size(x.size(0), x.size(1), w.result), x.dtype());
    Tensor taps = allocate_as(result, x.dtype());
    const kernels::Window window = for_kernels(w, x.size(1));
    parallel_for(x.size(0), result.numel() * w.kernel.numel(), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        kernels::of(x.dtype()).max_pool(window, image_at(images, i), image_at(result, i), image_at(taps, i));
    });
    return {std::move(result), std::move(taps)};
  }
  void backward(ReverseStep& step) const;
  static Values batch(const BatchStep& step) { return batch_by_folding(step); }
  auto attributes() const { return std::tie(w); }
};

/// Adds each window's value at its winner's place.
struct MaxUnpool {
  static constexpr kinds::Linear kind{"max_unpool", kSecond};
  SlidingWindow w;

  Tensor run(const Tensor& values, const Tensor& winners) const {
    const Tensor taps = in_order(winners, channels_last(values.dim()));
    const Tensor terms = in_order(values, channels_last(values.dim()));
    Tensor out = allocate_images(images_of_size(values.size(0), values.size(1), w.image), values.dtype());
    const kernels::Window window = for_kernels(w, values.size(1));
    parallel_for(values.size(0), out.numel(), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        kernels::of(out.dtype()).max_pool_gradient(window, image_at(terms, i), image_at(taps, i), image_at(out, i));
    });
    return out;
  }
  void transpose(ReverseStep& step) const {
    const Tensor winners = step.input(1).to(kFloat64);
    Tensor places = zeros({}, kFloat64);
    for (int64_t axis = 0; axis < w.axes(); ++axis) {
      const Tensor tap = floor(winners / w.kernel.part(axis + 1, w.axes()).numel()) % w.kernel[axis];
      const Tensor starts = along_axis(arange(w.result[axis]) * w.stride[axis] - w.padding[axis], w, axis);
      places = places * w.image[axis] + starts + tap * w.dilation[axis];
    }
    step.give(0, gather(step.grad().flatten(2), 2, places.to(kInt64).flatten(2)).reshape(winners.shape()));
  }
  static Values batch(const BatchStep& step) { return batch_by_folding(step); }
  auto attributes() const { return std::tie(w); }
};

void MaxPool::backward(ReverseStep& step) const { step.give(0, dispatch(MaxUnpool{w}, step.grad(), step.value(1))); }

/// How far the last window reaches past the padding, along each axis.
Shape overhang_of(const SlidingWindow& w) {
  Shape overhang;
  for (int64_t i = 0; i < w.axes(); ++i)
    overhang.push_back(
        std::max<int64_t>((w.result[i] - 1) * w.stride[i] + w.span(i) - w.image[i] - 2 * w.padding[i], 0));
  return overhang;
}

/// A depthwise convolution, or its transpose.
struct AvgPool {
  static constexpr kinds::Linear kind{"avg_pool"};
  SlidingWindow w;
  bool counts_padding;
  bool is_transposed = false;

  /// The elements that count in each window.
  Tensor counts(DType type) const {
    Tensor all = ones({}, type);
    for (int64_t i = 0; i < w.axes(); ++i) {
      const int64_t margin = counts_padding ? w.padding[i] : 0;
      pool::Vector<int64_t> inside(w.result[i]);
      for (int64_t window = 0; window < w.result[i]; ++window) {
        for (int64_t tap = 0, place = window * w.stride[i] - w.padding[i]; tap < w.kernel[i];
             ++tap, place += w.dilation[i])
          inside[window] += static_cast<int>(place >= -margin && place < w.image[i] + margin);
      }
      all = all * along_axis(tensor(inside), w, i);
    }
    return all;
  }
  Tensor run(const Tensor& x) const {
    // Multiplying by a power of two is exact, and this one keeps the sums from overflowing.
    const auto taps = static_cast<std::uint64_t>(w.kernel.numel());
    const double weight = 1 / static_cast<double>(std::bit_ceil(taps));
    const Shape none = Shape::filled(w.axes(), 0);
    const Shape overhang = overhang_of(w);
    const bool is_even = overhang == none && (counts_padding || w.padding == none);
    const auto scaled = [&](const Tensor& sums) {
      if (is_even) return std::has_single_bit(taps) ? sums : sums / (weight * static_cast<double>(taps));
      return sums / (weight * counts(x.dtype()));
    };
    Shape size = w.image;
    Shape cropping = none;
    for (int64_t i = 0; i < w.axes(); ++i) size[i] += overhang[i], cropping[i] = -overhang[i];
    const Tensor weights = full(images_of_size(x.size(1), 1, w.kernel), weight, x.dtype());
    const auto padded = [&](const Tensor& t, const Shape& after) {
      return overhang == none ? t : pad(t, pad_amounts(none, after));
    };
    const Shape images = images_of_size(x.size(0), x.size(1), size);
    if (is_transposed) return padded(convolve_by_channel(scaled(x), weights, images, w, true), cropping);
    return scaled(convolve_by_channel(padded(x, overhang), weights, images, w, false));
  }
  void transpose(ReverseStep& step) const {
    step.give(0, dispatch(AvgPool{w, counts_padding, !is_transposed}, step.grad()));
  }
  static Values batch(const BatchStep& step) { return batch_by_folding(step); }
  auto attributes() const { return std::tie(w, counts_padding, is_transposed); }
};

/// The kernel has floats alone. Integers that those cannot hold go axis by axis, which finds the same values.
Tensor max_pool_integers(Tensor x, const SlidingWindow& w) {
  if (x.dtype() != kInt64 ||
      (!is_transforming() && x.numel() > 0 && std::max(-amin(x).item(), amax(x).item()) < 0x1p24))
    return dispatch(MaxPool{w}, x.to(kFloat32)).to(x.dtype());
  Shape after = overhang_of(w);
  for (int64_t i = 0; i < w.axes(); ++i) after[i] += w.padding[i];
  x = pad(x, pad_amounts(w.padding, after), INT64_MIN);
  for (int64_t i = 0; i < w.axes(); ++i)
    x = amax(slice(narrow(unfold(x, 2 + i, w.span(i), w.stride[i]), 2 + i, 0, w.result[i]), -1, {}, {}, w.dilation[i]),
             -1);
  return x;
}

Tensor pool_with(const char* name, bool takes_max, const Input& x, int64_t spatial, SpatialSize kernel,
                 const PoolOptions& options) {
  const OpScope scope(name, x.where);
  if (!takes_max) require_floating(x);
  return as_image_batch(x, spatial, [&](const Tensor& images) {
    const SlidingWindow w(images.shape(), sizes_along(kernel, spatial),
                          options.stride.empty() ? kernel : options.stride, options.padding, options.dilation,
                          options.ceil_mode);
    for (int64_t axis = 0; axis < spatial; ++axis) {
      require(2 * w.padding[axis] <= w.kernel[axis] && (w.padding[axis] == 0 || w.dilation[axis] <= w.image[axis]),
              "with a padding of {}, a window could miss the input {}", w.padding[axis], x.shape());
    }
    if (!takes_max) return dispatch(AvgPool{w, options.count_include_pad}, images);
    return is_floating(x.dtype()) ? dispatch(MaxPool{w}, images) : max_pool_integers(images, w);
  });
}

/// Window i of n reaches from ⌊i size / n⌋ to ⌈(i + 1) size / n⌉. A short one repeats its last element.
Tensor adaptive_max_along(const Tensor& x, int64_t axis, int64_t count) {
  const int64_t size = x.size(axis);
  const int64_t longest = std::min(size, ceil_div(size, count) + 1);
  pool::Vector<int64_t> places;
  for (int64_t i = 0; i < count * longest; ++i)
    places.push_back(std::min(i / longest * size / count + i % longest, ceil_div((i / longest + 1) * size, count) - 1));
  const Shape order = channels_last(x.dim());
  const Tensor windows = movedim(index_select(x.permute(order), axis - 1, tensor(places)), -1, 1);
  return pool_with("adaptive_max_pool", true, windows, x.dim() - 2,
                   spatial_size_of(Shape::filled(x.dim() - 2, 1).with(axis - 2, longest)), {});
}

Tensor adaptive_pool(const char* name, bool takes_max, const Input& x, int64_t spatial, SpatialSize size) {
  const OpScope scope(name, x.where);
  if (!takes_max) require_floating(x);
  return as_image_batch(x, spatial, [&](Tensor images) {
    const Shape counts = sizes_along(size, spatial);
    const Shape given = images.shape().part(2, images.dim());
    require(counts.numel() > 0 && given.numel() > 0, "cannot pool {} to a size of {}", x.shape(), counts);
    if (!takes_max && counts.numel() == 1) return mean(images, channels_last(images.dim()).part(1, -1), true);
    Shape kernel;
    for (int64_t i = 0; i < spatial; ++i) kernel.push_back(given[i] % counts[i] == 0 ? given[i] / counts[i] : 0);
    if (kernel.numel() > 0) return pool_with(name, takes_max, images, spatial, spatial_size_of(kernel), {});
    for (int64_t i = 0; i < spatial; ++i)
      images = takes_max ? adaptive_max_along(images, 2 + i, counts[i])
                         : resampled(images, 2 + i, {Filter::Area, given[i], counts[i]});
    return images;
  });
}

}  // namespace

Tensor max_pool1d(const Input& x, SpatialSize kernel, const PoolOptions& options) {
  return pool_with("max_pool1d", true, x, 1, kernel, options);
}
Tensor max_pool2d(const Input& x, SpatialSize kernel, const PoolOptions& options) {
  return pool_with("max_pool2d", true, x, 2, kernel, options);
}
Tensor max_pool3d(const Input& x, SpatialSize kernel, const PoolOptions& options) {
  return pool_with("max_pool3d", true, x, 3, kernel, options);
}
Tensor avg_pool1d(const Input& x, SpatialSize kernel, const PoolOptions& options) {
  return pool_with("avg_pool1d", false, x, 1, kernel, options);
}
Tensor avg_pool2d(const Input& x, SpatialSize kernel, const PoolOptions& options) {
  return pool_with("avg_pool2d", false, x, 2, kernel, options);
}
Tensor avg_pool3d(const Input& x, SpatialSize kernel, const PoolOptions& options) {
  return pool_with("avg_pool3d", false, x, 3, kernel, options);
}

Tensor adaptive_max_pool1d(const Input& x, SpatialSize size) {
  return adaptive_pool("adaptive_max_pool1d", true, x, 1, size);
}
Tensor adaptive_max_pool2d(const Input& x, SpatialSize size) {
  return adaptive_pool("adaptive_max_pool2d", true, x, 2, size);
}
Tensor adaptive_max_pool3d(const Input& x, SpatialSize size) {
  return adaptive_pool("adaptive_max_pool3d", true, x, 3, size);
}
Tensor adaptive_avg_pool1d(const Input& x, SpatialSize size) {
  return adaptive_pool("adaptive_avg_pool1d", false, x, 1, size);
}
Tensor adaptive_avg_pool2d(const Input& x, SpatialSize size) {
  return adaptive_pool("adaptive_avg_pool2d", false, x, 2, size);
}
Tensor adaptive_avg_pool3d(const Input& x, SpatialSize size) {
  return adaptive_pool("adaptive_avg_pool3d", false, x, 3, size);
}

}  // namespace backtape
