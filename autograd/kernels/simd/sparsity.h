#pragma once

// Finds the terms of a product that are zero, as most are when `a` holds pixels or one-hot rows.
// Leaving them out changes no bit of the result, provided that `b` is finite.

#include <backtape/autograd/kernels/simd/pack.h>

namespace backtape::kernels::BACKTAPE_ISA {

/// Rows that share one list of terms. More rows would leave too few depths at which all are zero.
inline constexpr int kSparseRows = 3;

/// Judges from a small sample whether skipping repays its lists.
template <class T>
bool is_sparse(const Product& p) {
  if (p.row_offsets != nullptr || p.m < 12 || p.k < 48 || p.n < 2 * Pack<T>::kLanes || p.m * p.k < 8192) return false;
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

/// For each byte, the places of its set bits, as bytes from the lowest up.
inline constexpr struct SetBits {
  uint64_t places[256] = {};
  constexpr SetBits() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 7; bit >= 0; --bit) {
        if ((byte >> bit & 1) != 0) places[byte] = places[byte] << 8 | bit;
      }
    }
  }
} kSetBits;

/// Lists, strip after strip of a block of `a`, the depths at which some row of the strip is not zero.
template <class T, int64_t kMaxDepth>
class TermFinder {
 public:
  /// A strip must not cross a multiple of this many rows.
  static constexpr int64_t kBand = 48;

  TermFinder(const T* a, int64_t rows, int64_t depth, const Block& strides)
      : a_(a), rows_(rows), depth_(depth), row_stride_(strides.row_stride), column_stride_(strides.column_stride) {}

  const uint8_t* listed() const { return listed_; }

  /// Returns the length of the list. Strips must come in order.
  int64_t find(int64_t row, int64_t height) {
    uint8_t* end = listed_;
    if (column_stride_ == 1) {
      const T* starts[kSparseRows];
      for (int r = 0; r < kSparseRows; ++r) starts[r] = a_ + (row + smaller(r, height - 1)) * row_stride_;
      for_each_pack<T>(depth_, [&](int64_t k, int64_t lanes) {
        P bits = P::load(starts[0] + k, lanes);
        for (int r = 1; r < kSparseRows; ++r) bits = hn::Or(bits.raw, P::load(starts[r] + k, lanes).raw);
        end = append<P::kLanes>(end, k, (bits == 0).bits() ^ ((1U << P::kLanes) - 1));
      });
      return end - listed_;
    }
    if (row % kBand == 0) mark_band(row);
    for (int64_t word = 0, words = steps(depth_, kWordBits); word < words; ++word) {
      Word used = 0;
      for (int64_t r = 0; r < height; ++r) used |= marks_[word][row % kBand + r];
      end = append<kWordBits>(end, word * kWordBits, used);
    }
    return end - listed_;
  }

 private:
  using P = Pack<T>;
  using Word = hwy::MakeUnsigned<T>;
  static constexpr int64_t kWordBits = 8 * sizeof(Word);
  static_assert(kMaxDepth <= 256, "depths are listed as bytes");

  /// Lists the depths from `first` on whose bits are set.
  template <int kBits>
  static HWY_INLINE uint8_t* append(uint8_t* end, int64_t first, uint64_t bits) {
    for (int at = 0; at < kBits; at += 8) {
      const uint64_t depths = kSetBits.places[bits >> at & 255] + (first + at) * 0x0101010101010101U;
      __builtin_memcpy(end, &depths, sizeof depths);
      end += __builtin_popcountll(bits >> at & 255);
    }
    return end;
  }

  /// For a transposed `a`, whose rows are the lanes: words with a bit for each depth that is not zero.
  void mark_band(int64_t first_row) {
    const hn::ScalableTag<Word> tag;
    for (int64_t first = 0; first < depth_; first += kWordBits) {
      const T* const a = a_ + first_row + first * column_stride_;
      const int64_t last = smaller(kWordBits, depth_ - first) - 1;
      for_each_pack<T>(smaller(kBand, rows_ - first_row), [&, step = column_stride_](int64_t i, int64_t lanes) {
        auto zeros = hn::Not(hn::Zero(tag));
#pragma GCC unroll 4
        for (int64_t k = last; k >= 0; --k) {  // a true lane is −1
          zeros = hn::Sub(hn::Add(zeros, zeros),
                          hn::VecFromMask(tag, hn::RebindMask(tag, (P::load(a + k * step + i, lanes) == 0).raw)));
        }
        hn::StoreU(hn::Not(zeros), tag, marks_[first / kWordBits] + i);
      });
    }
  }

  const T* a_;
  int64_t rows_;
  int64_t depth_;
  int64_t row_stride_;
  int64_t column_stride_;
  uint8_t listed_[kMaxDepth + 16];
  Word marks_[kMaxDepth / kWordBits][kBand];
};

}  // namespace backtape::kernels::BACKTAPE_ISA
