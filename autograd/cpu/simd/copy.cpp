#include <backtape/autograd/cpu/simd/pack.h>

#include <cstring>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

/// Transposes a patch of 128 bits by one vector of `Tag`, each half of a wide vector on its own.
template <class Tag, class T>
HWY_INLINE void transpose_patch(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int kSide = 16 / sizeof(T);
  const hn::Full128<T> half;
  hn::Vec<Tag> rows[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    const auto low = hn::LoadU(half, from + i * from_stride);
    if constexpr (sizeof rows[i] == 16) {
      rows[i] = low;
    } else {
      rows[i] = hn::Combine(Tag(), hn::LoadU(half, from + (kSide + i) * from_stride), low);
    }
  }
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
    hn::Vec<Tag> zipped[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) {
      zipped[i] = i % 2 == 0 ? hn::InterleaveLower(Tag(), rows[i / 2], rows[(i + kSide) / 2])
                             : hn::InterleaveUpper(Tag(), rows[i / 2], rows[(i - 1 + kSide) / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) rows[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) hn::StoreU(rows[i], Tag(), to + i * to_stride);
}

/// Returns false if the block is smaller than one patch. The last patches overlap those before them.
template <class Tag, class T>
bool transpose(int64_t rows, int64_t columns, const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int64_t kHeight = 16 / sizeof(T);
  constexpr int64_t kWidth = sizeof(hn::Vec<Tag>) / sizeof(T);
  if (rows < kHeight || columns < kWidth) return false;
  // A band uses up each cache line of the source before it can be evicted.
  for (int64_t band = 0; band < rows; band += 4 * kHeight) {
    for (int64_t j = 0; j < columns; j += kWidth) {
      const int64_t column = smaller(j, columns - kWidth);
      for (int64_t i = band; i < smaller(band + 4 * kHeight, rows); i += kHeight) {
        const int64_t row = smaller(i, rows - kHeight);
        transpose_patch<Tag>(from + column * from_stride + row, from_stride, to + row * to_stride + column, to_stride);
      }
    }
  }
  return true;
}

template <class T>
HWY_INLINE void copy_row(int64_t count, T* to, int64_t to_stride, const T* from, int64_t from_stride) {
  if (to_stride == 1 && from_stride == -1) {
    for (int64_t i = 0; i < count; ++i) to[i] = from[-i];
  } else if (to_stride != 1 || (from_stride != 0 && from_stride != 1)) {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
  } else if constexpr (std::floating_point<T>) {
    using P = Pack<T>;
    if (count < P::kLanes) return (from_stride == 0 ? P::splat(*from) : P::load(from, count)).store(to, count);
    // The last vector overlaps the one before it, which is cheaper than a masked store.
    const auto copy_with = [&](auto read) {
      for (int64_t i = 0; i + P::kLanes < count; i += P::kLanes) read(i).store(to + i);
      read(count - P::kLanes).store(to + count - P::kLanes);
    };
    if (from_stride == 1) return copy_with([from](int64_t i) { return P::load(from + i); });
    copy_with([value = P::splat(*from)](int64_t) { return value; });
  } else if (from_stride == 1) {
    std::memmove(to, from, static_cast<size_t>(count) * sizeof(T));
  } else {
    const T value = *from;
    for (int64_t i = 0; i < count; ++i) to[i] = value;
  }
}

}  // namespace

template <class T>
void copy_block(int64_t rows, int64_t columns, Block to, Block from) {
  T* const out = static_cast<T*>(to.data);
  const T* const in = static_cast<const T*>(from.data);
  if (from.row_stride == 1 && from.column_stride > 1 && to.column_stride == 1 &&
      (transpose<hn::CappedTag<T, 32 / sizeof(T)>>(rows, columns, in, from.column_stride, out, to.row_stride) ||
       transpose<hn::Full128<T>>(rows, columns, in, from.column_stride, out, to.row_stride))) {
    return;
  }
  for (int64_t row = 0; row < rows && columns > 0; ++row) {
    copy_row(columns, out + row * to.row_stride, to.column_stride, in + row * from.row_stride, from.column_stride);
  }
}

template void copy_block<float>(int64_t, int64_t, Block, Block);
template void copy_block<double>(int64_t, int64_t, Block, Block);

void add_copies(Table& table) {
  table.of[kBool].copy = copy_block<uint8_t>;
  table.of[kUInt8].copy = copy_block<uint8_t>;
  table.of[kInt64].copy = copy_block<int64_t>;
  table.of[kFloat32].copy = copy_block<float>;
  table.of[kFloat64].copy = copy_block<double>;
}

}  // namespace backtape::kernels::BACKTAPE_ISA
