#include <backtape/autograd/cpu/simd/pack.h>

#include <cmath>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

template <Reduction kReduction, class V>
HWY_INLINE V combine(V a, V b) {
  if constexpr (kReduction == Reduction::Min) return minimum(a, b);
  if constexpr (kReduction == Reduction::Max) return maximum(a, b);
  if constexpr (std::signed_integral<V>) {
    return static_cast<V>(combine<kReduction>(static_cast<uint64_t>(a), static_cast<uint64_t>(b)));  // wraps around
  } else {
    return kReduction == Reduction::Product ? a * b : a + b;
  }
}

template <Reduction kReduction, class V>
HWY_INLINE V term(V x) {
  return kReduction == Reduction::SumOfSquares ? static_cast<V>(x * x) : x;
}

template <Reduction kReduction, class T>
HWY_INLINE T reduce_row(const T* row, int64_t count) {
  using P = Pack<T>;
  constexpr bool kIsSum = kReduction != Reduction::Min && kReduction != Reduction::Max;
  // A minimum is the maximum of the negatives. NaN is tracked apart, which keeps the chains short.
  Mask<T> are_numbers = P::first(P::kLanes);
  const auto join = [](P a, P b) { return kIsSum ? a + b : quick_max(a, b); };
  const auto load = [&](int64_t i, int64_t lanes) {
    const P x = P::load(row + i, lanes);
    if (kIsSum) return term<kReduction>(x);
    are_numbers = are_numbers & (x == x);
    const P value = kReduction == Reduction::Min ? -x : x;
    return lanes == P::kLanes ? value : where(P::first(lanes), value, -INFINITY);
  };
  P total = kIsSum ? 0 : -INFINITY;
  int64_t start = 0;
  for (; start + 4 * P::kLanes <= count; start += 4 * P::kLanes) {
    const auto part = [&](int64_t i) { return load(start + i * P::kLanes, P::kLanes); };
    for (int64_t line = 0; line < 4 * P::kLanes; line += 64 / sizeof(T))
      __builtin_prefetch(row + start + line + 2048 / sizeof(T));
    total = join(total, join(join(part(0), part(1)), join(part(2), part(3))));
  }
  for_each_pack<T>(count - start, [&](int64_t i, int64_t lanes) { total = join(total, load(start + i, lanes)); });
  if (kIsSum) return total.lane_sum().first_lane();
  if (!are_numbers.all()) return NAN;
  return (kReduction == Reduction::Min ? -total.lane_max() : total.lane_max()).first_lane();
}

template <class T>
HWY_INLINE T multiply_row(const T* row, int64_t count) {
  using P = Pack<T>;
  P product = 1;
  for_each_pack<T>(
      count, [&](int64_t i, int64_t lanes) { product = product * where(P::first(lanes), P::load(row + i, lanes), 1); });
  T lanes[P::kLanes];
  product.store(lanes);
  for (int64_t i = 1; i < P::kLanes; ++i) lanes[0] *= lanes[i];
  return lanes[0];
}

template <Reduction kReduction, class T>
void reduce_each_row(int64_t rows, int64_t columns, const void* in, int64_t row_stride, void* out) {
  for (int64_t r = 0; r < rows; ++r) {
    const T* row = static_cast<const T*>(in) + r * row_stride;
    if constexpr (std::floating_point<T>) {
      static_cast<T*>(out)[r] =
          kReduction == Reduction::Product ? multiply_row(row, columns) : reduce_row<kReduction>(row, columns);
    } else {
      T total = row[0];
      for (int64_t i = 1; i < columns; ++i) total = combine<kReduction>(total, row[i]);
      static_cast<T*>(out)[r] = total;
    }
  }
}

template <Reduction kReduction, class T>
void reduce_each_column(int64_t rows, int64_t columns, const void* in, int64_t row_stride, void* out) {
  const T* const values = static_cast<const T*>(in);
  T* const totals = static_cast<T*>(out);
  if constexpr (std::floating_point<T>) {
    // Narrow rows are joined into wide ones of whole vectors, whose totals are then reduced again.
    constexpr int64_t kJoined = Pack<T>::kLanes;
    constexpr int64_t kNarrow = 32;
    if (columns <= kNarrow && row_stride == columns && rows >= 4 * kJoined) {
      T parts[(kJoined + 1) * kNarrow];
      const int64_t rest = rows % kJoined;
      reduce_each_column<kReduction, T>(rows / kJoined, kJoined * columns, in, kJoined * columns, parts);
      reduce_each_column<kReduction, T>(rest, columns, values + (rows - rest) * columns, columns,
                                        parts + kJoined * columns);
      return reduce_each_column<of_parts(kReduction), T>(kJoined + smaller(rest, 1), columns, parts, columns, out);
    }
  }
  // Eight rows a pass: few enough streams for the prefetcher, and few loads and stores of the totals.
  for (int64_t first = 0; first < rows; first += 8) {
    const T* const band = values + first * row_stride;
    const int64_t height = smaller(8, rows - first);
    const auto reduce_band = [&](auto load) {
      auto total = term<kReduction>(load(band));
#pragma GCC unroll 8
      for (int64_t r = 1; r < height; ++r)
        total = combine<kReduction>(total, term<kReduction>(load(band + r * row_stride)));
      return first == 0 ? total : combine<kReduction>(load(totals), total);
    };
    if constexpr (std::floating_point<T>) {
      for_each_pack<T>(columns, [&](int64_t i, int64_t lanes) {
        reduce_band([&](const T* row) { return Pack<T>::load(row + i, lanes); }).store(totals + i, lanes);
      });
    } else {
      for (int64_t i = 0; i < columns; ++i) totals[i] = reduce_band([&](const T* row) { return row[i]; });
    }
  }
}

template <class T, Reduction... kReductions>
void add_for(Kernels& kernels) {
  ((kernels.reduce_each_row[kReductions] = reduce_each_row<kReductions, T>), ...);
  ((kernels.reduce_each_column[kReductions] = reduce_each_column<kReductions, T>), ...);
}

}  // namespace

void add_reductions(Table& table) {
  using enum Reduction;
  add_for<uint8_t, Min, Max>(table.of[kBool]);
  add_for<uint8_t, Min, Max>(table.of[kUInt8]);
  add_for<int64_t, Sum, Product, Min, Max>(table.of[kInt64]);
  add_for<float, Sum, SumOfSquares, Product, Min, Max>(table.of[kFloat32]);
  add_for<double, Sum, SumOfSquares, Product, Min, Max>(table.of[kFloat64]);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
