#include <backtape/autograd/kernels/simd/pack.h>

#include <cstring>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

HWY_INLINE void transpose_4x4(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  const hn::Full128<float> tag;
  const auto zip = [&](auto a, auto b, auto& low, auto& high) {
    low = hn::InterleaveLower(tag, a, b);
    high = hn::InterleaveUpper(tag, a, b);
  };
  hn::Vec<hn::Full128<float>> half[4];
  hn::Vec<hn::Full128<float>> whole[4];
  zip(hn::LoadU(tag, from), hn::LoadU(tag, from + 2 * from_stride), half[0], half[1]);
  zip(hn::LoadU(tag, from + from_stride), hn::LoadU(tag, from + 3 * from_stride), half[2], half[3]);
  zip(half[0], half[2], whole[0], whole[1]);
  zip(half[1], half[3], whole[2], whole[3]);
  for (int i = 0; i < 4; ++i) hn::StoreU(whole[i], tag, to + i * to_stride);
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
  int64_t done_rows = 0;
  int64_t done_columns = 0;
  if constexpr (std::same_as<T, float>) {
    if (from.row_stride == 1 && from.column_stride > 1 && to.column_stride == 1) {
      done_rows = rows / 4 * 4;
      done_columns = columns / 4 * 4;
      // Sixteen rows at a time use up each cache line of the source before it can be evicted.
      for (int64_t band = 0; band < done_rows; band += 16) {
        for (int64_t column = 0; column < done_columns; column += 4) {
          for (int64_t row = band; row < smaller(band + 16, done_rows); row += 4) {
            transpose_4x4(in + column * from.column_stride + row, from.column_stride,
                          out + row * to.row_stride + column, to.row_stride);
          }
        }
      }
    }
  }
  for (int64_t row = done_columns == columns ? done_rows : 0; row < rows && columns > 0; ++row) {
    const int64_t first = row < done_rows ? done_columns : 0;
    copy_row(columns - first, out + row * to.row_stride + first * to.column_stride, to.column_stride,
             in + row * from.row_stride + first * from.column_stride, from.column_stride);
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
