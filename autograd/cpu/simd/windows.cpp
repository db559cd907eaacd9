// The parts of convolution and pooling that are not matrix products. Their vectors run over channels.

#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/cpu/simd/pack.h>

#include <cmath>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

template <class T>
void weighted_sum(const Runs& runs, const void* factors, void* out) {
  using P = Pack<T>;
  const auto [data, offsets, count, width] = runs;
  if (count > 512) {  // adding stretches, and then halves, keeps a long float32 sum accurate
    const Scratch rest(width * int64_t{sizeof(T)});
    const int64_t half = count / 2;
    weighted_sum<T>({data, offsets, half, width}, factors, out);
    weighted_sum<T>({data, offsets + half, count - half, width}, static_cast<const T*>(factors) + half * width,
                    rest.data());
    for (int64_t c = 0; c < width; ++c) static_cast<T*>(out)[c] += static_cast<const T*>(rest.data())[c];
    return;
  }
  const auto weigh = [&, data = static_cast<const T*>(data), offsets = offsets, count = count,
                      width = width]<int kVectors>(int64_t first, int64_t lanes) {
    P sums[kVectors];
    for (P& sum : sums) sum = 0;
    for (int64_t stretch = 0; stretch < count; stretch += 32) {
      P parts[kVectors];
      for (P& part : parts) part = 0;
      for (int64_t i = stretch; i < smaller(stretch + 32, count); ++i) {
        for (int v = 0; v < kVectors; ++v) {
          const int64_t c = first + v * P::kLanes;
          parts[v] = mul_add(P::load(data + offsets[i] + c, lanes),
                             P::load(static_cast<const T*>(factors) + i * width + c, lanes), parts[v]);
        }
      }
      for (int v = 0; v < kVectors; ++v) sums[v] = sums[v] + parts[v];
    }
    for (int v = 0; v < kVectors; ++v) sums[v].store(static_cast<T*>(out) + first + v * P::kLanes, lanes);
  };
  int64_t done = 0;
  for (; done + 4 * P::kLanes <= width; done += 4 * P::kLanes) weigh.template operator()<4>(done, P::kLanes);
  for_each_pack<T>(width - done, [&](int64_t c, int64_t lanes) { weigh.template operator()<1>(done + c, lanes); });
}

template <class T>
void add_to_runs(const Runs& runs, const void* terms, const void* factor) {
  using P = Pack<T>;
  const Runs own = runs;
  for (int64_t i = 0; i < own.count; ++i) {
    T* const run = static_cast<T*>(own.data) + own.offsets[i];
    const T* const term = static_cast<const T*>(terms) + i * own.width;
    for_each_pack<T>(own.width, [&](int64_t c, int64_t lanes) {
      const P scale = factor != nullptr ? P::load(static_cast<const T*>(factor) + c, lanes) : P(1);
      mul_add(P::load(term + c, lanes), scale, P::load(run + c, lanes)).store(run + c, lanes);
    });
  }
}

/// The taps of one window that lie inside the image, along one axis.
struct TapRange {
  TapRange(const Window::Axis& axis, int64_t position)
      : start(position * axis.stride - axis.padding), end(axis.kernel) {
    while (start + begin * axis.dilation < 0) ++begin;
    while (start + (end - 1) * axis.dilation >= axis.size) --end;
  }
  int64_t start;
  int64_t begin = 0;
  int64_t end;
};

/// Calls `body(place in the result, lanes, for_each_tap)` for each vector of each window, where
/// `for_each_tap(visit)` calls `visit(place in the image, the tap's number)`.
template <class T, class Body>
HWY_INLINE void for_each_window(const Window w, const Body& body) {
  const Window::Axis& depth = w.axes[0];
  const Window::Axis& height = w.axes[1];
  const Window::Axis& width = w.axes[2];
  for (int64_t line = 0, at = 0; line < depth.result * height.result; ++line) {
    const TapRange deep(depth, line / height.result);
    const TapRange down(height, line % height.result);
    for (int64_t x = 0; x < width.result; ++x, at += w.channels) {
      const TapRange across(width, x);
      for_each_pack<T>(w.channels, [&](int64_t c, int64_t lanes) {
        body(at + c, lanes, [&](const auto& visit) {
          for (int64_t k = deep.begin; k < deep.end; ++k) {
            for (int64_t i = down.begin; i < down.end; ++i) {
              const int64_t row = (deep.start + k * depth.dilation) * height.size + down.start + i * height.dilation;
              Pack<T> tap = Pack<T>::splat(static_cast<T>((k * height.kernel + i) * width.kernel + across.begin));
              for (int64_t j = across.begin; j < across.end; ++j, tap = tap + 1)
                visit((row * width.size + across.start + j * width.dilation) * w.channels + c, tap);
            }
          }
        });
      });
    }
  }
}

template <class T>
[[gnu::flatten]] void max_pool(const Window& window, const void* image, void* result, void* taps) {
  using P = Pack<T>;
  for_each_window<T>(window, [&](int64_t at, int64_t lanes, const auto& for_each_tap) {
    P best = -INFINITY;
    P winner = -1;
    for_each_tap([&](int64_t place, P tap) {
      const P value = P::load(static_cast<const T*>(image) + place, lanes);
      const Mask<T> wins = (value > best) | !(value == value) | (winner < 0);
      best = where(wins, value, best);
      winner = where(wins, tap, winner);
    });
    best.store(static_cast<T*>(result) + at, lanes);
    winner.store(static_cast<T*>(taps) + at, lanes);
  });
}

template <class T>
[[gnu::flatten]] void max_pool_gradient(const Window& window, const void* grad, const void* taps, void* image) {
  using P = Pack<T>;
  T* const out = static_cast<T*>(image);
  __builtin_memset(out, 0,
                   window.axes[0].size * window.axes[1].size * window.axes[2].size * window.channels * sizeof(T));
  for_each_window<T>(window, [&](int64_t at, int64_t lanes, const auto& for_each_tap) {
    const P upstream = P::load(static_cast<const T*>(grad) + at, lanes);
    const P winner = P::load(static_cast<const T*>(taps) + at, lanes);
    for_each_tap([&](int64_t place, P tap) {
      (P::load(out + place, lanes) + where(winner == tap, upstream, 0)).store(out + place, lanes);
    });
  });
}

template <class T>
void add_windows_for(Kernels& kernels) {
  kernels.weighted_sum = weighted_sum<T>;
  kernels.add_to_runs = add_to_runs<T>;
  kernels.max_pool = max_pool<T>;
  kernels.max_pool_gradient = max_pool_gradient<T>;
}

}  // namespace

void add_windows(Table& table) {
  add_windows_for<float>(table.of[kFloat32]);
  add_windows_for<double>(table.of[kFloat64]);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
