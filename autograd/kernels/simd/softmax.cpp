#include <backtape/autograd/kernels/simd/functions.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

/// What a softmax over a band of rows leaves behind, one lane for each row.
template <class T>
struct Band {
  static constexpr int64_t kRows = Pack<T>::kLanes;
  T peaks[kRows] = {};
  T sums[kRows] = {};  // of exp(x − peak)
};

/// Rows that are shorter than two vectors take a lane each, which needs no sums across lanes.
template <class T>
HWY_INLINE Band<T> exponentiate_short(int64_t columns, const T* in, T* out) {
  using P = Pack<T>;
  T turned[2 * P::kLanes][P::kLanes];
  for (int64_t c = 0; c < columns; ++c) {
    for (int64_t r = 0; r < P::kLanes; ++r) turned[c][r] = in[r * columns + c];
  }
  P peak = -INFINITY;
  for (int64_t c = 0; c < columns; ++c) peak = quick_max(peak, P::load(turned[c]));
  P sum = 0;
  for (int64_t c = 0; c < columns; ++c) {
    const P value = exp_of_negative(P::load(turned[c]) - peak);
    value.store(turned[c]);
    sum = sum + value;
  }
  Band<T> band;
  peak.store(band.peaks);
  sum.store(band.sums);
  if (out == nullptr) return band;
  const P scale = 1 / sum;
  for (int64_t c = 0; c < columns; ++c) (P::load(turned[c]) * scale).store(turned[c]);
  for (int64_t c = 0; c < columns; ++c) {
    for (int64_t r = 0; r < P::kLanes; ++r) out[r * columns + c] = turned[c][r];
  }
  return band;
}

/// Finds the peaks and sums of up to a band of rows and, if `out` is set, writes their softmax there.
template <class T>
HWY_INLINE Band<T> exponentiate(int64_t rows, int64_t columns, const T* in, T* out) {
  using P = Pack<T>;
  if (columns < 2 * P::kLanes) {
    if (rows == P::kLanes) return exponentiate_short(columns, in, out);
    T padded[2 * P::kLanes * P::kLanes] = {};
    for (int64_t i = 0; i < rows * columns; ++i) padded[i] = in[i];
    const Band<T> band = exponentiate_short(columns, padded, padded);
    for (int64_t i = 0; out != nullptr && i < rows * columns; ++i) out[i] = padded[i];
    return band;
  }
  // Each stage runs over all the rows, so that they overlap in the processor.
  Band<T> band;
  for (int64_t r = 0; r < rows; ++r) {
    P peak = P::load(in + (r + 1) * columns - P::kLanes);
    for (int64_t i = 0; i + P::kLanes < columns; i += P::kLanes) peak = quick_max(peak, P::load(in + r * columns + i));
    band.peaks[r] = peak.lane_max().first_lane();
  }
  for (int64_t r = 0; r < rows; ++r) {
    band.sums[r] = row_sum<T>(columns, [&](int64_t i, int64_t lanes) {
                     const P value = exp_of_negative(P::load(in + r * columns + i, lanes) - P::splat(band.peaks[r]));
                     if (out != nullptr) value.store(out + r * columns + i, lanes);
                     return value;
                   }).first_lane();
  }
  for (int64_t r = 0; out != nullptr && r < rows; ++r) {
    const P scale = 1 / P::splat(band.sums[r]);
    for_each_pack<T>(columns, [&](int64_t i, int64_t lanes) {
      (P::load(out + r * columns + i, lanes) * scale).store(out + r * columns + i, lanes);
    });
  }
  return band;
}

template <class T>
[[gnu::flatten]] void softmax_rows(int64_t rows, int64_t columns, const void* source, void* result, bool logarithm) {
  using P = Pack<T>;
  const int64_t step = columns <= 1024 ? P::kLanes : 1;
  for (int64_t first = 0; first < rows; first += step) {
    const T* const in = static_cast<const T*>(source) + first * columns;
    T* const out = static_cast<T*>(result) + first * columns;
    const int64_t height = smaller(step, rows - first);
    Band<T> band = exponentiate(height, columns, in, logarithm ? nullptr : out);
    if (!logarithm) continue;
    log(P::load(band.sums)).store(band.sums);
    for (int64_t r = 0; r < height; ++r) {
      for_each_pack<T>(columns, [&](int64_t i, int64_t lanes) {
        const P value = P::load(in + r * columns + i, lanes) - P::splat(band.peaks[r]) - P::splat(band.sums[r]);
        value.store(out + r * columns + i, lanes);
      });
    }
  }
}

template <class T>
[[gnu::flatten]] void surprise_rows(int64_t rows, int64_t columns, const void* source, const int64_t* labels,
                                    void* losses, void* slopes) {
  using P = Pack<T>;
  for (int64_t first = 0; first < rows; first += P::kLanes) {
    const T* const in = static_cast<const T*>(source) + first * columns;
    T* const out = static_cast<T*>(slopes) + first * columns;
    const int64_t height = smaller(P::kLanes, rows - first);
    Band<T> band = exponentiate(height, columns, in, out);
    log(P::load(band.sums)).store(band.sums);
    for (int64_t r = 0; r < height; ++r) {
      const int64_t at = r * columns + labels[first + r];
      static_cast<T*>(losses)[first + r] = band.sums[r] - (in[at] - band.peaks[r]);
      out[at] -= 1;
      if (!(out[at] > T{-1} / 256)) continue;
      // That subtraction has cancelled most digits, and the other probabilities add up to the same.
      out[at] = 0;
      out[at] = -row_sum<T>(columns, [&](int64_t i, int64_t lanes) {
                   return P::load(out + r * columns + i, lanes);
                 }).first_lane();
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
void add_softmax_for(Kernels& kernels) {
  kernels.softmax = softmax_rows<T>;
  kernels.softmax_surprise = surprise_rows<T>;
  kernels.softmax_gradient = [](int64_t rows, int64_t columns, const void* grad, const void* result, void* out,
                                bool log) {
    (log ? gradient_rows<T, true> : gradient_rows<T, false>)(rows, columns, static_cast<const T*>(grad),
                                                             static_cast<const T*>(result), static_cast<T*>(out));
  };
}

}  // namespace

void add_softmax(Table& table) {
  add_softmax_for<float>(table.of[kFloat32]);
  add_softmax_for<double>(table.of[kFloat64]);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
