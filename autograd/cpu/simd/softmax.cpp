#include <backtape/autograd/cpu/simd/functions.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

/// Rows that are shorter than two vectors take a lane each, which needs no sums across lanes.
template <class T>
class ShortRows {
 public:
  using P = Pack<T>;
  static constexpr int64_t kColumnLimit = 2 * P::kLanes;

  explicit ShortRows(int64_t columns) : columns_(columns) {}

  /// Calls `body(first row, rows)` for each vector of rows, which it reads by column and overwrites.
  template <class Body>
  HWY_INLINE void transform(int64_t rows, const T* in, T* out, const Body& body) {
    for (int64_t first = 0; first < rows; first += kRows) {
      const int64_t height = smaller(kRows, rows - first);
      for (int64_t c = 0; c < columns_; ++c) P(0).store(transposed_[c] + (height - 1) / P::kLanes * P::kLanes);
      copy_block<T>(columns_, height, {transposed_, kRows}, {const_cast<T*>(in) + first * columns_, 1, columns_});
      for (at_ = 0; at_ < height; at_ += P::kLanes) {
        peak_ = -INFINITY;
        for (int64_t c = 0; c < columns_; ++c) peak_ = quick_max(peak_, column(c));
        body(first + at_, smaller(P::kLanes, height - at_));
      }
      copy_block<T>(height, columns_, {out + first * columns_, columns_}, {transposed_, 1, kRows});
    }
  }

  HWY_INLINE P column(int64_t c) const { return P::load(transposed_[c] + at_); }
  HWY_INLINE P minus_peak(int64_t c) const { return column(c) - peak_; }
  HWY_INLINE void set(int64_t c, P values) { values.store(transposed_[c] + at_); }

 private:
  static constexpr int64_t kRows = 64;
  P peak_;
  T transposed_[kColumnLimit][kRows];
  int64_t columns_;
  int64_t at_ = 0;
};

template <class T>
HWY_INLINE void softmax_of_short(int64_t rows, int64_t columns, const T* in, T* out, bool logarithm) {
  using P = Pack<T>;
  ShortRows<T> transposed(columns);
  transposed.transform(rows, in, out, [&](int64_t, int64_t) {
    P sum = 0;
    for (int64_t c = 0; c < columns; ++c) {
      const P shifted = transposed.minus_peak(c);
      const P power = bounded_exp(shifted);
      transposed.set(c, logarithm ? shifted : power);
      sum = sum + power;
    }
    const P amount = logarithm ? log(sum) : 1 / sum;
    for (int64_t c = 0; c < columns; ++c)
      transposed.set(c, logarithm ? transposed.column(c) - amount : transposed.column(c) * amount);
  });
}

/// The label's slope is minus the sum of the other probabilities, since p − 1 would cancel.
template <class T>
HWY_INLINE void cross_entropy_of_short(int64_t rows, int64_t columns, const T* in, const int64_t* labels, T* losses,
                                       T* slopes) {
  using P = Pack<T>;
  ShortRows<T> transposed(columns);
  transposed.transform(rows, in, slopes, [&](int64_t first, int64_t lanes) {
    int32_t narrowed[P::kLanes] = {};
    for (int64_t r = 0; r < lanes; ++r) narrowed[r] = static_cast<int32_t>(labels[first + r]);
    const P label = P::from_integers(hn::LoadU(hn::Rebind<int32_t, typename P::Tag>(), narrowed));
    P picked = 0;
    P others = 0;
    P sum = 0;
    P number = 0;
    for (int64_t c = 0; c < columns; ++c, number = number + 1) {
      const P shifted = transposed.minus_peak(c);
      const P power = bounded_exp(shifted);
      transposed.set(c, power);
      picked = where(label == number, shifted, picked);
      others = others + where(label == number, 0, power);
      sum = sum + power;
    }
    const P scale = 1 / sum;
    number = 0;
    for (int64_t c = 0; c < columns; ++c, number = number + 1) {
      transposed.set(c, where(label == number, -others, transposed.column(c)) * scale);
    }
    (log(sum) - picked).store(losses + first, lanes);
  });
}

/// What a softmax over a band of longer rows leaves behind, one lane for each row.
template <class T>
struct Band {
  static constexpr int64_t kRows = Pack<T>::kLanes;
  T peaks[kRows] = {};
  T sums[kRows] = {};  // of exp(x − peak)
};

/// Finds the peaks and sums of up to a band of rows and, if `out` is set, writes their softmax there.
template <class T>
HWY_INLINE Band<T> exponentiate(int64_t rows, int64_t columns, const T* in, T* out) {
  using P = Pack<T>;
  // Each stage runs over all the rows, so that they overlap in the processor.
  Band<T> band;
  for (int64_t r = 0; r < rows; ++r) {
    P peak = P::load(in + (r + 1) * columns - P::kLanes);
    for (int64_t i = 0; i + P::kLanes < columns; i += P::kLanes) peak = quick_max(peak, P::load(in + r * columns + i));
    band.peaks[r] = peak.lane_max().first_lane();
  }
  for (int64_t r = 0; r < rows; ++r) {
    band.sums[r] = row_sum<T>(columns, [&](int64_t i, int64_t lanes) {
                     const P value = bounded_exp(P::load(in + r * columns + i, lanes) - P::splat(band.peaks[r]));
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
  if (columns < ShortRows<T>::kColumnLimit) {
    return softmax_of_short(rows, columns, static_cast<const T*>(source), static_cast<T*>(result), logarithm);
  }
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
[[gnu::flatten]] void cross_entropy_rows(int64_t rows, int64_t columns, const void* source, const int64_t* labels,
                                         void* losses, void* slopes) {
  using P = Pack<T>;
  if (columns < ShortRows<T>::kColumnLimit) {
    return cross_entropy_of_short(rows, columns, static_cast<const T*>(source), labels, static_cast<T*>(losses),
                                  static_cast<T*>(slopes));
  }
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
      (kLog ? g - bounded_exp(y) * total : y * (g - total)).store(out + i, lanes);
    });
  }
}

template <class T>
void add_softmax_for(Kernels& kernels) {
  kernels.softmax = softmax_rows<T>;
  kernels.cross_entropy = cross_entropy_rows<T>;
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
