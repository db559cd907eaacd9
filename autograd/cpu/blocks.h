#pragma once

// Cutting arrays of one shape and any layouts into blocks of rows and columns.

#include <backtape/autograd/cpu/strided.h>

#include <algorithm>
#include <array>

namespace backtape::kernels {

/// The loop nest in the output's memory order, with adjacent axes merged. It has at least two axes.
template <std::size_t kArrays>
struct Loops {
  Shape sizes;
  std::array<Shape, kArrays> strides;
  bool transposing = false;

  Loops(const Shape& shape, std::span<const Array> arrays) {
    for (const int64_t axis : detail::memory_order(shape, arrays[0].strides)) {
      if (shape[axis] == 1) continue;
      bool merges = !sizes.empty();
      for (size_t i = 0; merges && i < arrays.size(); ++i) {
        merges = strides[i].back() == arrays[i].strides[axis] * shape[axis];
      }
      if (!merges) append_axis(arrays.size());
      sizes.back() *= shape[axis];
      for (size_t i = 0; i < arrays.size(); ++i) strides[i].back() = arrays[i].strides[axis];
    }
    while (sizes.size() < 2) {
      append_axis(arrays.size());
      if (sizes.size() == 2) swap_axes(0, 1, arrays.size());
    }
    // An input that is adjacent along another axis gets that axis as the rows of each block.
    for (size_t i = 1; i < arrays.size() && !transposing; ++i) {
      const int64_t adjacent = std::ranges::find(strides[i], 1) - strides[i].begin();
      transposing = strides[i].back() > 1 && adjacent < sizes.size();
      if (transposing) swap_axes(adjacent, sizes.size() - 2, arrays.size());
    }
  }

  /// Each of many small matrices would be a block. If that is so, the long axis becomes the columns.
  bool turn_to_long_axis(size_t arrays) {
    const int64_t last = sizes.size() - 1;
    const int64_t longest = std::ranges::max_element(sizes) - sizes.begin();
    if (longest >= last - 1 || sizes[longest] < 32 || sizes.numel() > 32 * sizes[longest]) return false;
    swap_axes(last, last - 1, arrays), swap_axes(longest, last, arrays);
    return transposing = true;
  }

 private:
  void append_axis(size_t arrays) {
    sizes.push_back(1);
    for (size_t i = 0; i < arrays; ++i) strides[i].push_back(1);
  }
  void swap_axes(int64_t a, int64_t b, size_t arrays) {
    std::swap(sizes[a], sizes[b]);
    for (size_t i = 0; i < arrays; ++i) std::swap(strides[i][a], strides[i][b]);
  }
};

/// Blocks of about `size` elements, numbered in the first array's memory order.
template <std::size_t kArrays>
class Blocks {
 public:
  struct Place {
    int64_t plane, row, column, rows, columns;
  };

  Blocks(const Loops<kArrays>& loops, std::span<const Array> arrays, int64_t size)
      : loops_(loops),
        arrays_(arrays),
        planes_(loops.sizes.part(0, loops.sizes.size() - 2)),
        rows_(loops.sizes[planes_.size()]),
        columns_(loops.sizes.back()) {
    constexpr int64_t kTransposedColumns = 64;
    block_columns_ = std::min(columns_, loops.transposing ? std::max(kTransposedColumns, size / rows_) : size);
    block_rows_ = std::min(rows_, size / block_columns_);
    across_ = detail::ceil_div(columns_, block_columns_);
    down_ = detail::ceil_div(rows_, block_rows_);
  }

  int64_t count() const { return planes_.numel() * down_ * across_; }
  Place place_of(int64_t block) const {
    const int64_t row = block / across_ % down_ * block_rows_;
    const int64_t column = block % across_ * block_columns_;
    return {block / across_ / down_, row, column, std::min(block_rows_, rows_ - row),
            std::min(block_columns_, columns_ - column)};
  }
  /// In an order in which the planes change fastest, for when they are interleaved in memory.
  Place interleaved_place_of(int64_t block) const {
    const int64_t planes = planes_.numel();
    return place_of(block % planes * down_ * across_ + block / planes);
  }
  /// The next block, without a division.
  Place after(Place place) const {
    place.column += block_columns_;
    if (place.column >= columns_) place.column = 0, place.row += block_rows_;
    if (place.row >= rows_) place.row = 0, ++place.plane;
    place.rows = std::min(block_rows_, rows_ - place.row);
    place.columns = std::min(block_columns_, columns_ - place.column);
    return place;
  }
  Block of(std::size_t array, const Place& place) const {
    const Shape& strides = loops_.strides[array];
    const int64_t row_stride = strides[planes_.size()];
    const int64_t offset =
        detail::offset_of(place.plane, planes_, strides) + place.row * row_stride + place.column * strides.back();
    return {arrays_[array].data + offset * element_size(arrays_[array].type), row_stride, strides.back()};
  }

 private:
  const Loops<kArrays>& loops_;
  std::span<const Array> arrays_;
  Shape planes_;
  int64_t rows_, columns_;
  int64_t block_rows_, block_columns_;
  int64_t down_, across_;
};

inline bool is_contiguous(const Block& block, int64_t rows, int64_t columns) {
  return block.column_stride == 1 && (rows == 1 || block.row_stride == columns);
}

/// Gives an input's blocks as adjacent elements. A broadcast one is often the same from block to block, and is then
/// copied once.
class BlockReader {
 public:
  void* read(const Block& block, int64_t rows, int64_t columns, DType type, void* buffer) {
    if (is_contiguous(block, rows, columns)) return block.data;
    if (block.data != source_ || rows != rows_ || columns != columns_) {
      of(type).copy(rows, columns, {buffer, columns, 1}, block);
      source_ = block.data, rows_ = rows, columns_ = columns;
    }
    return buffer;
  }

 private:
  const void* source_ = nullptr;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
};

}  // namespace backtape::kernels
