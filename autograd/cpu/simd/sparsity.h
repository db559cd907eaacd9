#pragma once

// Finds the terms of a product that are zero, as most are when `a` holds pixels or one-hot rows.
// Leaving them out changes no bit of the result, provided that `b` is finite.

#include <backtape/autograd/cpu/simd/tile.h>

namespace backtape::kernels::BACKTAPE_ISA {

/// Rows that share their marks. More rows would leave too few depths at which all are zero.
inline constexpr int kSparseRows = 3;

/// Judges from a small sample whether skipping repays the search.
template <class T>
bool is_sparse(const Product& p) {
  if (p.row_offsets != nullptr || p.m < 12 || p.k < 32 || p.n < 2 * Pack<T>::kLanes || p.m * p.k * p.n < 1 << 18)
    return false;
  if (p.a.column_stride != 1 && p.a.row_stride != 1) return false;
  constexpr int64_t kSamples = 32;
  int64_t empty = 0;
  for (int64_t i = 0; i < kSamples; ++i) {
    const int64_t row = (p.m - kSparseRows) * i / kSamples;
    const int64_t depth = p.k * (i * 40503 % 65536) / 65536;  // steps of the golden ratio
    const T* const a = static_cast<const T*>(p.a.data) + row * p.a.row_stride + depth * p.a.column_stride;
    int64_t zeros = 0;
    for (int r = 0; r < kSparseRows; ++r) zeros += a[r * p.a.row_stride] == 0 ? 1 : 0;
    empty += zeros / kSparseRows;
  }
  return 3 * empty >= kSamples;
}

template <class T>
bool is_finite(const T* values, int64_t rows, int64_t columns, int64_t row_stride) {
  using P = Pack<T>;
  if (row_stride == columns && rows > 1) return is_finite(values, 1, rows * columns, 0);
  P faults = 0;  // x − x is +0 unless x is NaN or infinite
  for (int64_t r = 0; r < rows; ++r, values += row_stride) {
    for_each_pack<T>(columns, [&](int64_t i, int64_t lanes) {
      const P x = P::load(values + i, lanes);
      faults = hn::Or(faults.raw, (x - x).raw);
    });
  }
  return (faults == 0).all();
}

/// The marks of a band of `a`: for each strip, a bit for each depth at which some row is not zero.
template <class T>
struct Marks {
  using P = Pack<T>;
  static constexpr int64_t kStrips = larger(8, P::kLanes);  // so that the rows fill whole vectors
  static constexpr int64_t kRows = kStrips * kSparseRows;

  DepthBits strips[kStrips];

  [[gnu::flatten]] void find(const T* a, int64_t rows, int64_t depth, const Block& strides) {
    if (strides.column_stride == 1) return find_along_rows(a, rows, depth, strides.row_stride);
    rows == kRows ? find_across_rows(a, kRows, depth, strides.column_stride)
                  : find_across_rows(a, rows, depth, strides.column_stride);
  }

 private:
  void find_along_rows(const T* a, int64_t rows, int64_t depth, int64_t row_stride) {
    for (int64_t row = 0; row < rows; row += kSparseRows) {
      const T* starts[kSparseRows];
      for (int r = 0; r < kSparseRows; ++r) starts[r] = a + smaller(row + r, rows - 1) * row_stride;
      for (int64_t first = 0; first < depth; first += 64) {
        uint64_t zeros = 0;
        const auto mark = [&](int64_t k, int64_t lanes) {
          P bits = 0;
          for (const T* start : starts) bits = hn::Or(bits.raw, P::load(start + first + k, lanes).raw);
          zeros |= (bits == 0).bits() << k;
        };
        if (depth - first < 64) {
          for_each_pack<T>(depth - first, mark);
          zeros |= ~uint64_t{0} << (depth - first);
        } else {
#pragma GCC unroll 8
          for (int64_t k = 0; k < 64; k += P::kLanes) mark(k, P::kLanes);
        }
        strips[row / kSparseRows][first / 64] = ~zeros;
      }
    }
  }

  /// For a transposed `a`. Each lane is a row, and collects a word of bits.
  void find_across_rows(const T* a, int64_t rows, int64_t depth, int64_t column_stride) {
    using Word = hwy::MakeUnsigned<T>;
    constexpr int64_t kWordBits = 8 * sizeof(Word);
    constexpr int64_t kPacks = kRows / P::kLanes;
    const hn::ScalableTag<Word> tag;
    for (int64_t first = 0; first < depth; first += kWordBits) {
      hn::Vec<decltype(tag)> zeros[kPacks];
      for (auto& words : zeros) words = hn::Not(hn::Zero(tag));
      for (int64_t k = smaller(first + kWordBits, depth) - 1; k >= first; --k) {
#pragma GCC unroll 6
        for (int64_t i = 0; i < kPacks; ++i) {
          const P values = P::load(a + k * column_stride + i * P::kLanes, larger(rows - i * P::kLanes, 0));
          const auto minus_ones = hn::VecFromMask(tag, hn::RebindMask(tag, (values == 0).raw));
          zeros[i] = hn::Sub(hn::Add(zeros[i], zeros[i]), minus_ones);
        }
      }
      Word used[kRows];
      for (int64_t i = 0; i < kPacks; ++i) hn::StoreU(hn::Not(zeros[i]), tag, used + i * P::kLanes);
      for (int64_t strip = 0; strip < kStrips; ++strip) {
        uint64_t bits = 0;
        for (int r = 0; r < kSparseRows; ++r) bits |= used[strip * kSparseRows + r];
        uint64_t& word = strips[strip][first / 64];
        word = first % 64 == 0 ? bits : word | bits << first % 64;
      }
    }
  }
};

}  // namespace backtape::kernels::BACKTAPE_ISA
