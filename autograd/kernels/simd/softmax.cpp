#include <backtape/autograd/kernels/simd/functions.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

/// The sum of `term(index, lanes)` over a row, in every lane. Stretches keep a long float32 sum accurate.
template <class T, class Term>
HWY_INLINE Pack<T> row_sum(int64_t columns, const Term& term) {
  constexpr int64_t kStretch = 4096;
  Pack<T> total = 0;
  for (int64_t start = 0; start < columns; start += kStretch) {
    Pack<T> part = 0;
    for_each_pack<T>(smaller(kStretch, columns - start), [&](int64_t i, int64_t lanes) {
      const Pack<T> value = term(start + i, lanes);
      part = part + (lanes == Pack<T>::kLanes ? value : where(Pack<T>::first(lanes), value, 0));
    });
    total = total + part;
  }
  return total.lane_sum();
}

// Each stage runs over a band of rows, so that short rows overlap in the processor and share one log.
template <class T, bool kLog>
[[gnu::flatten]] void softmax_rows(int64_t rows, int64_t columns, const T* in, T* out) {
  using P = Pack<T>;
  const int64_t band = columns <= 512 ? P::kLanes : 1;
  for (int64_t first = 0; first < rows; first += band, in += band * columns, out += band * columns) {
    const int64_t height = smaller(band, rows - first);
    T peaks[P::kLanes];
    T sums[P::kLanes] = {};
    for (int64_t r = 0; r < height; ++r) {
      P peak = -INFINITY;
      for_each_pack<T>(columns, [&](int64_t i, int64_t lanes) {
        peak = quick_max(peak, where(P::first(lanes), P::load(in + r * columns + i, lanes), peak));
      });
      peaks[r] = peak.lane_max().first_lane();
    }
    for (int64_t r = 0; r < height; ++r) {
      sums[r] = row_sum<T>(columns, [&](int64_t i, int64_t lanes) {
                  const P value = exp_of_negative(P::load(in + r * columns + i, lanes) - P::splat(peaks[r]));
                  if (!kLog) value.store(out + r * columns + i, lanes);
                  return value;
                }).first_lane();
    }
    (kLog ? log(P::load(sums)) : 1 / P::load(sums)).store(sums);
    for (int64_t r = 0; r < height; ++r) {
      for_each_pack<T>(columns, [&](int64_t i, int64_t lanes) {
        const P value = P::load((kLog ? in : out) + r * columns + i, lanes);
        const P result = kLog ? value - P::splat(peaks[r]) - P::splat(sums[r]) : value * P::splat(sums[r]);
        result.store(out + r * columns + i, lanes);
      });
    }
  }
}

template <class T, bool kLog>
[[gnu::flatten]] void gradient_rows(int64_t rows, int64_t columns, const T* grad, const T* result, T* out) {
  using P = Pack<T>;
  for (int64_t r = 0; r < rows; ++r, grad += columns, result += columns, out += columns) {
    const P total = row_sum<T>(columns, [&](int64_t i, int64_t lanes) {
      return kLog ? P::load(grad + i, lanes) : P::load(grad + i, lanes) * P::load(result + i, lanes);
    });
    for_each_pack<T>(columns, [&](int64_t i, int64_t lanes) {
      const P g = P::load(grad + i, lanes);
      const P y = P::load(result + i, lanes);
      (kLog ? g - exp_of_negative(y) * total : y * (g - total)).store(out + i, lanes);
    });
  }
}

template <class T>
void add_for(Kernels& kernels) {
  kernels.softmax = [](int64_t rows, int64_t columns, const void* in, void* out, bool log) {
    (log ? softmax_rows<T, true> : softmax_rows<T, false>)(rows, columns, static_cast<const T*>(in),
                                                           static_cast<T*>(out));
  };
  kernels.softmax_gradient = [](int64_t rows, int64_t columns, const void* grad, const void* result, void* out,
                                bool log) {
    (log ? gradient_rows<T, true> : gradient_rows<T, false>)(rows, columns, static_cast<const T*>(grad),
                                                             static_cast<const T*>(result), static_cast<T*>(out));
  };
}

}  // namespace

void add_softmax(Table& table) {
  add_for<float>(table.of[kFloat32]);
  add_for<double>(table.of[kFloat64]);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
