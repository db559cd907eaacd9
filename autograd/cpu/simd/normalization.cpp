#include <backtape/autograd/cpu/simd/pack.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

template <class T>
HWY_INLINE Pack<T> at(const void* array, int64_t index, int64_t lanes) {
  return Pack<T>::load(static_cast<const T*>(array) + index, lanes);
}

/// A row's mean, found as an offset from its first element. That of a constant is the constant itself.
template <class T, class Element>
HWY_INLINE Pack<T> row_mean(int64_t columns, const Element& element) {
  const Pack<T> first = Pack<T>::splat(element(0, 1).first_lane());
  return first + row_sum<T>(columns, [&](int64_t i, int64_t lanes) { return element(i, lanes) - first; }) /
                     static_cast<double>(columns);
}

/// It takes a second pass, so that it cannot cancel.
template <class T, class Element>
HWY_INLINE Pack<T> row_variance(int64_t columns, const Element& element, Pack<T> mean) {
  return row_sum<T>(columns,
                    [&](int64_t i, int64_t lanes) {
                      const Pack<T> centred = element(i, lanes) - mean;
                      return centred * centred;
                    }) /
         static_cast<double>(columns);
}

/// The mean and 1 / the deviation of a row whose squares overflow.
template <class T>
[[gnu::noinline, gnu::cold]] void statistics_of_huge(const T* row, int64_t columns, bool is_centred, Pack<T>& mean,
                                                     Pack<T>& inverse) {
  constexpr double kScale = sizeof(T) == 4 ? 0x1p-84 : 0x1p-600;
  const auto scaled = [&](int64_t i, int64_t lanes) { return Pack<T>::load(row + i, lanes) * kScale; };
  if (is_centred) mean = row_mean<T>(columns, scaled);
  inverse = kScale / sqrt(row_variance<T>(columns, scaled, mean));
  mean = mean / kScale;
}

/// Calls `body(start of the row, its mean, 1 / its deviation)`. A few rows go through each pass together, so
/// that they overlap in the processor.
template <class T, class Body>
HWY_INLINE void with_row_statistics(const Normalization& n, const Body& body) {
  using P = Pack<T>;
  constexpr int64_t kBand = 4;
  for (int64_t first = 0; first < n.rows; first += kBand) {
    const int64_t height = smaller(kBand, n.rows - first);
    const auto start = [&](int64_t r) { return (first + r) * n.columns; };
    const auto row = [&](int64_t r) {
      return [x = static_cast<const T*>(n.x) + start(r)](int64_t i, int64_t lanes) { return P::load(x + i, lanes); };
    };
    P means[kBand];
    P inverses[kBand];
    for (int64_t r = 0; r < height; ++r) means[r] = n.is_centred ? row_mean<T>(n.columns, row(r)) : P(0);
    for (int64_t r = 0; r < height; ++r) inverses[r] = 1 / sqrt(row_variance<T>(n.columns, row(r), means[r]) + n.eps);
    for (int64_t r = 0; r < height; ++r) {
      if (!(inverses[r].first_lane() > 0))
        statistics_of_huge(static_cast<const T*>(n.x) + start(r), n.columns, n.is_centred, means[r], inverses[r]);
      body(start(r), means[r], inverses[r]);
    }
  }
}

template <class T>
[[gnu::flatten]] void layer_norm(const Normalization& rows) {
  using P = Pack<T>;
  const Normalization n = rows;
  with_row_statistics<T>(n, [&](int64_t row, P mean, P inverse) {
    for_each_pack<T>(n.columns, [&](int64_t i, int64_t lanes) {
      const P unit = (at<T>(n.x, row + i, lanes) - mean) * inverse;
      mul_add(unit, at<T>(n.scale, i, lanes), at<T>(n.shift, i, lanes)).store(static_cast<T*>(n.out) + row + i, lanes);
    });
  });
}

/// With u the normalized row and h = grad · scale: dx = (h − mean(h) − u · mean(h u)) / deviation.
template <class T>
[[gnu::flatten]] void layer_norm_gradient(const Normalization& rows) {
  using P = Pack<T>;
  const Normalization n = rows;
  T* const sums = static_cast<T*>(n.sums);
  __builtin_memset(sums, 0, 2 * n.columns * sizeof(T));
  const P share = 1 / static_cast<double>(n.columns);
  with_row_statistics<T>(n, [&](int64_t row, P mean, P inverse) {
    const auto unit = [&](int64_t i, int64_t lanes) { return (at<T>(n.x, row + i, lanes) - mean) * inverse; };
    const auto h = [&](int64_t i, int64_t lanes) { return at<T>(n.grad, row + i, lanes) * at<T>(n.scale, i, lanes); };
    const P mean_h = n.is_centred ? row_sum<T>(n.columns, h) * share : P(0);
    const P mean_hu =
        row_sum<T>(n.columns, [&](int64_t i, int64_t lanes) { return h(i, lanes) * unit(i, lanes); }) * share;
    for_each_pack<T>(n.columns, [&](int64_t i, int64_t lanes) {
      const P g = at<T>(n.grad, row + i, lanes);
      const P u = unit(i, lanes);
      ((h(i, lanes) - mean_h - u * mean_hu) * inverse).store(static_cast<T*>(n.out) + row + i, lanes);
      mul_add(g, u, P::load(sums + i, lanes)).store(sums + i, lanes);
      (g + P::load(sums + n.columns + i, lanes)).store(sums + n.columns + i, lanes);
    });
  });
}

template <class T>
[[gnu::flatten]] void column_moments(const Normalization& rows) {
  using P = Pack<T>;
  const Normalization n = rows;
  T* const sums = static_cast<T*>(n.sums);
  for (int64_t first = 0; first < n.rows; first += 16) {
    for_each_pack<T>(n.columns, [&](int64_t i, int64_t lanes) {
      const P mean = at<T>(n.mean, i, lanes);
      P products = 0;
      P total = 0;
      for (int64_t r = first; r < smaller(first + 16, n.rows); ++r) {
        const P centred = at<T>(n.x, r * n.columns + i, lanes) - mean;
        const P g = n.grad != nullptr ? at<T>(n.grad, r * n.columns + i, lanes) : centred;
        products = mul_add(g, centred, products);
        total = total + g;
      }
      (first == 0 ? products : products + P::load(sums + i, lanes)).store(sums + i, lanes);
      (first == 0 ? total : total + P::load(sums + n.columns + i, lanes)).store(sums + n.columns + i, lanes);
    });
  }
}

template <class T>
[[gnu::flatten]] void column_affine(const Normalization& rows) {
  const Normalization n = rows;
  for (int64_t row = 0; row < n.rows * n.columns; row += n.columns) {
    for_each_pack<T>(n.columns, [&](int64_t i, int64_t lanes) {
      Pack<T> value = mul_add(at<T>(n.x, row + i, lanes) - at<T>(n.mean, i, lanes), at<T>(n.scale, i, lanes),
                              at<T>(n.shift, i, lanes));
      if (n.grad != nullptr) value = mul_add(at<T>(n.grad, row + i, lanes), at<T>(n.grad_scale, i, lanes), value);
      value.store(static_cast<T*>(n.out) + row + i, lanes);
    });
  }
}

template <class T>
void add_normalizations_for(Kernels& kernels) {
  kernels.layer_norm = layer_norm<T>;
  kernels.layer_norm_gradient = layer_norm_gradient<T>;
  kernels.column_moments = column_moments<T>;
  kernels.column_affine = column_affine<T>;
}

}  // namespace

void add_normalizations(Table& table) {
  add_normalizations_for<float>(table.of[kFloat32]);
  add_normalizations_for<double>(table.of[kFloat64]);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
