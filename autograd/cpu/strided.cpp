#include <backtape/autograd/cpu/blocks.h>
#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/detail/pool.h>

#include <algorithm>
#include <array>

namespace backtape::kernels {
namespace {

using detail::ceil_div;

constexpr int64_t kBlockElements = 2048;
constexpr int64_t kLongRow = 256;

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
      inputs[i] = readers_[i].read(blocks[i], rows, columns, arrays_[i].type, buffer(i));
    }
    const bool direct = is_contiguous(blocks[0], rows, columns);
    function_.kernel(rows * columns, direct ? blocks[0].data : buffer(0), &inputs[1], function_.parameter);
    if (!direct) copy_to_output(rows, columns, blocks[0], {buffer(0), columns, 1});
  }

 private:
  // The odd length keeps the buffers off each other's cache sets.
  static constexpr int64_t kBufferBytes = kBlockElements * 8 + 320;
  void* buffer(size_t i) const { return static_cast<std::byte*>(buffers_.data()) + i * kBufferBytes; }

  const Map& function_;
  std::span<const Array> arrays_;
  Scratch buffers_{kMaxArrays * kBufferBytes};
  std::array<BlockReader, kMaxArrays> readers_;
};

}  // namespace

void map(const Map& function, const Shape& shape, std::span<const Array> arrays) {
  const int64_t count = shape.numel();
  if (count == 0) return;
  Loops<kMaxArrays> loops(shape, arrays);
  const auto is_plain = [&](const Shape& strides) { return strides.back() == 1; };
  if (loops.sizes.back() == count && function.kernel != nullptr &&
      std::ranges::all_of(std::span(loops.strides).first(arrays.size()), is_plain)) {
    std::array<Block, kMaxArrays> whole;
    for (size_t i = 0; i < arrays.size(); ++i) whole[i].data = arrays[i].data;
    return map_row(function, arrays, count, whole, 0);
  }
  const bool are_bytes = std::ranges::all_of(arrays, [](const Array& array) { return element_size(array.type) == 1; });
  const bool is_turned = loops.turn_to_long_axis(arrays.size());
  const Blocks cut(loops, arrays, are_bytes ? 4 * kBlockElements : kBlockElements);
  const int64_t cycles = count * (function.cycles_per_8 + (loops.transposing ? 4 : 0)) / 8;

  parallel_for(cut.count(), cycles, [&](int64_t begin, int64_t end) {
    BlockMapper mapper(function, arrays);
    std::array<Block, kMaxArrays> blocks;
    auto place = cut.place_of(begin);
    for (int64_t task = begin; task < end; ++task, place = cut.after(place)) {
      if (is_turned) place = cut.interleaved_place_of(task);
      for (size_t i = 0; i < arrays.size(); ++i) blocks[i] = cut.of(i, place);
      mapper.run(place.rows, place.columns, blocks);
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
