#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/cpu/strided.h>
#include <backtape/autograd/detail/pool.h>

#include <algorithm>
#include <array>

namespace backtape::kernels {
namespace {

using detail::ceil_div;

constexpr int64_t kBlockElements = 2048;
constexpr int64_t kTransposedColumns = 64;
constexpr int64_t kLongRow = 256;

/// The loop nest in the output's memory order, with adjacent axes merged. It has at least two axes.
struct Loops {
  Shape sizes;
  std::array<Shape, kMaxArrays> strides;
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

bool is_contiguous(const Block& block, int64_t rows, int64_t columns) {
  return block.column_stride == 1 && (rows == 1 || block.row_stride == columns);
}

/// One row of blocks whose columns are adjacent.
void map_row(const Map& function, std::span<const Array> arrays, int64_t columns,
             const std::array<Block, kMaxArrays>& blocks, int64_t row) {
  std::array<Contiguous, kMaxArrays> runs{};
  for (size_t i = 0; i < arrays.size(); ++i) {
    const DType type = arrays[i].type;
    runs[i] = {static_cast<std::byte*>(blocks[i].data) + row * blocks[i].row_stride * element_size(type), type};
  }
  map_contiguous(function, columns, std::span(runs).first(arrays.size()));
}

/// Applies a kernel to one block after another, through buffers where a block is not contiguous.
class BlockMapper {
 public:
  BlockMapper(const Map& function, std::span<const Array> arrays) : function_(function), arrays_(arrays) {}

  void run(int64_t rows, int64_t columns, const std::array<Block, kMaxArrays>& blocks) {
    const auto copy_to_output = of(arrays_[0].type).copy;
    if (function_.kernel == nullptr) return copy_to_output(rows, columns, blocks[0], blocks[1]);
    // Long rows with adjacent columns need no buffer.
    const bool are_rows_plain = std::ranges::all_of(std::span(blocks).first(arrays_.size()),
                                                    [](const Block& block) { return block.column_stride == 1; });
    if (rows > 1 && columns >= kLongRow && are_rows_plain) {
      for (int64_t row = 0; row < rows; ++row) map_row(function_, arrays_, columns, blocks, row);
      return;
    }
    std::array<const void*, kMaxArrays> inputs{};
    for (size_t i = 1; i < arrays_.size(); ++i) {
      const bool direct = is_contiguous(blocks[i], rows, columns);
      inputs[i] = direct ? blocks[i].data : buffer(i);
      // A broadcast input is often the same from block to block, and is then buffered once.
      const Buffered wanted{blocks[i].data, rows, columns};
      if (direct || buffered_[i] == wanted) continue;
      of(arrays_[i].type).copy(rows, columns, {buffer(i), columns, 1}, blocks[i]);
      buffered_[i] = wanted;
    }
    const bool direct = is_contiguous(blocks[0], rows, columns);
    function_.kernel(rows * columns, direct ? blocks[0].data : buffer(0), &inputs[1], function_.parameter);
    if (!direct) copy_to_output(rows, columns, blocks[0], {buffer(0), columns, 1});
  }

 private:
  struct Buffered {
    const void* source = nullptr;
    int64_t rows = 0;
    int64_t columns = 0;
    bool operator==(const Buffered&) const = default;
  };

  // The odd length keeps the buffers off each other's cache sets.
  static constexpr int64_t kBufferBytes = kBlockElements * 8 + 320;
  void* buffer(size_t i) const { return static_cast<std::byte*>(buffers_.data()) + i * kBufferBytes; }

  const Map& function_;
  std::span<const Array> arrays_;
  Scratch buffers_{kMaxArrays * kBufferBytes};
  std::array<Buffered, kMaxArrays> buffered_;
};

}  // namespace

void map(const Map& function, const Shape& shape, std::span<const Array> arrays) {
  const int64_t count = shape.numel();
  if (count == 0) return;
  const Loops loops(shape, arrays);
  const int64_t row_axis = loops.sizes.size() - 2;
  const int64_t rows = loops.sizes[row_axis];
  const int64_t columns = loops.sizes.back();
  const auto is_plain = [&](const Shape& strides) { return strides.back() == 1; };
  if (columns == count && function.kernel != nullptr &&
      std::ranges::all_of(std::span(loops.strides).first(arrays.size()), is_plain)) {
    std::array<Block, kMaxArrays> whole;
    for (size_t i = 0; i < arrays.size(); ++i) whole[i].data = arrays[i].data;
    return map_row(function, arrays, count, whole, 0);
  }
  const bool are_bytes = std::ranges::all_of(arrays, [](const Array& array) { return element_size(array.type) == 1; });
  const int64_t block = are_bytes ? 4 * kBlockElements : kBlockElements;
  const int64_t widest = loops.transposing ? std::max(kTransposedColumns, block / rows) : block;
  const int64_t block_columns = std::min(columns, widest);
  const int64_t block_rows = std::min(rows, block / block_columns);
  const int64_t across = ceil_div(columns, block_columns);
  const int64_t down = ceil_div(rows, block_rows);
  const Shape planes = loops.sizes.part(0, row_axis);
  const int64_t cycles = count * (function.cycles_per_8 + (loops.transposing ? 4 : 0)) / 8;

  parallel_for(planes.numel() * down * across, cycles, [&](int64_t begin, int64_t end) {
    BlockMapper mapper(function, arrays);
    std::array<Block, kMaxArrays> blocks;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t column = task % across * block_columns;
      const int64_t row = task / across % down * block_rows;
      for (size_t i = 0; i < arrays.size(); ++i) {
        const Shape& strides = loops.strides[i];
        const int64_t offset = detail::offset_of(task / across / down, planes, strides) + row * strides[row_axis] +
                               column * strides.back();
        blocks[i] = {arrays[i].data + offset * element_size(arrays[i].type), strides[row_axis], strides.back()};
      }
      mapper.run(std::min(block_rows, rows - row), std::min(block_columns, columns - column), blocks);
    }
  });
}

void reduce(Reduction reduction, DType type, int64_t outer, int64_t length, int64_t inner, const std::byte* in,
            std::byte* out) {
  // Long runs are reduced in pieces, and then the pieces' results, which also keeps a float32 sum accurate.
  const int64_t piece = inner == 1 ? 4096 : inner <= 32 ? 512 : 128;
  const int64_t pieces = ceil_div(length, piece);
  const int64_t size = element_size(type);
  const Scratch partial(pieces > 1 ? outer * pieces * inner * size : 0);
  std::byte* const results = pieces > 1 ? static_cast<std::byte*>(partial.data()) : out;
  const int64_t cycles = outer * length * inner / 4;

  if (inner == 1 && pieces == 1) {
    parallel_for(outer, cycles + 4 * outer, [&](int64_t begin, int64_t end) {
      of(type).reduce_each_row[reduction](end - begin, length, in + begin * length * size, length, out + begin * size);
    });
    return;
  }
  const int64_t across = ceil_div(inner, kBlockElements);
  parallel_for(outer * pieces * across, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t column = task % across * kBlockElements;
      const int64_t result = task / across;
      const int64_t first = result % pieces * piece;
      const int64_t count = std::min(piece, length - first);
      const std::byte* from = in + ((result / pieces * length + first) * inner + column) * size;
      std::byte* to = results + (result * inner + column) * size;
      if (inner == 1) {
        of(type).reduce_each_row[reduction](1, count, from, count, to);
      } else {
        of(type).reduce_each_column[reduction](count, std::min(kBlockElements, inner - column), from, inner, to);
      }
    }
  });
  if (pieces > 1) reduce(of_parts(reduction), type, outer, pieces, inner, results, out);
}

}  // namespace backtape::kernels
