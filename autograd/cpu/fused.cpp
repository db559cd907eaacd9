#include <backtape/autograd/cpu/blocks.h>
#include <backtape/autograd/cpu/fused.h>
#include <backtape/autograd/cpu/scratch.h>

#include <cstring>
#include <utility>

namespace backtape::kernels {
namespace {

using Cut = Blocks<kMaxFusedArrays>;

constexpr int64_t kMostBlockBytes = 6144;
constexpr int64_t kBeyondCache = int64_t{1} << 19;  // elements
constexpr int64_t kBlockBytes = 3072;               // whole strips of a chain, for every width of vector

/// Adds a block of adjacent terms into sums, which repeat where their stride is 0.
void add_into_sums(const Block& sums, int64_t rows, int64_t columns, DType type, const void* terms, void* buffer) {
  const Kernels& table = of(type);
  const bool adds_rows = sums.row_stride == 0 && rows > 1;
  if (sums.column_stride == 0) {
    table.reduce_each_row[Reduction::Sum](adds_rows ? 1 : rows, adds_rows ? rows * columns : columns, terms, columns,
                                          buffer);
    terms = buffer, columns = 1;
  } else if (adds_rows) {
    table.reduce_each_column[Reduction::Sum](rows, columns, terms, columns, buffer);
    terms = buffer;
  }
  if (adds_rows) rows = 1;
  if (is_contiguous(sums, rows, columns)) {
    return table.binary[Binary::Add](rows * columns, sums.data, std::array<const void*, 2>{sums.data, terms}.data(), 0);
  }
  with_type(type, [&]<class T>() {
    const T* term = static_cast<const T*>(terms);
    for (int64_t row = 0; row < rows; ++row) {
      T* const totals = static_cast<T*>(sums.data) + row * sums.row_stride;
      for (int64_t at = 0; at < columns; ++at) totals[at * sums.column_stride] += *term++;
    }
  });
}

/// One thread's buffers.
class BlockRunner {
 public:
  BlockRunner(const FusedKernel& kernel, const Cut& cut, const Shape& shape, std::span<const Array> arrays)
      : kernel_(kernel),
        cut_(cut),
        arrays_(arrays),
        memory_(static_cast<int64_t>(kernel.operand_count * (kBufferBytes + sizeof(ChainOperand)))),
        operands_(static_cast<ChainOperand*>(buffer(kernel.operand_count))) {
    for (size_t i = 0; i < kernel.operand_count; ++i) operands_[i] = {buffer(i), false};
    for (size_t i = 1; i < kernel.first_sum && shape.numel() >= kBeyondCache; ++i)
      is_streamed_[i] = detail::extent(shape, arrays[i].strides) >= kBeyondCache;
  }

  /// `sums` says where each sum's memory now is.
  void run(const Cut::Place& place, std::span<std::byte* const> sums) {
    const auto [rows, columns] = std::pair(place.rows, place.columns);
    streams_ = 0;
    for (size_t i = 1; i < kernel_.first_sum; ++i) point_at(i, cut_.of(i, place), rows, columns);
    for (int64_t done = 0; const auto& step : kernel_.steps) {
      prefetch_share(done++);
      if (const auto* const chain = std::get_if<FusedKernel::Chain>(&step)) {
        of(chain->type)
            .run_chain(chain->links.data(), chain->links.data() + chain->links.size(), operands_, rows * columns);
      } else if (const auto* const call = std::get_if<FusedKernel::Call>(&step)) {
        const void* const inputs[] = {operands_[call->operands[0]].data, operands_[call->operands[1]].data,
                                      operands_[call->operands[2]].data};
        call->function.kernel(rows * columns, operands_[call->result].data, inputs, call->function.parameter);
      } else {
        const auto [sum, terms] = std::get<FusedKernel::AddToSum>(step);
        Block totals = cut_.of(sum, place);
        totals.data = sums[sum] + (static_cast<std::byte*>(totals.data) - arrays_[sum].data);
        add_into_sums(totals, rows, columns, arrays_[sum].type, operands_[terms].data, buffer(0));
      }
    }
    for (size_t i = kernel_.first_output; i < kernel_.first_sum; ++i) {
      if (operands_[i].data == buffer(i))
        of(arrays_[i].type).copy(rows, columns, cut_.of(i, place), {buffer(i), columns, 1});
    }
  }

 private:
  // The odd length keeps the buffers off each other's cache sets.
  static constexpr int64_t kBufferBytes = kMostBlockBytes + 320;
  void* buffer(size_t i) const { return static_cast<std::byte*>(memory_.data()) + i * kBufferBytes; }

  void point_at(size_t i, const Block& block, int64_t rows, int64_t columns) {
    if (is_contiguous(block, rows, columns)) {
      operands_[i] = {block.data, false};
      const int64_t bytes = rows * columns * element_size(arrays_[i].type);
      if (is_streamed_[i])
        next_blocks_[streams_++] = {static_cast<std::byte*>(block.data) + bytes, static_cast<size_t>(bytes)};
    } else if (i >= kernel_.first_output) {
      operands_[i] = {buffer(i), false};
    } else if (block.column_stride == 0 && (rows == 1 || block.row_stride == 0) && !kernel_.is_read_in_full[i]) {
      operands_[i] = {block.data, true};
    } else {
      operands_[i] = {readers_[i].read(block, rows, columns, arrays_[i].type, buffer(i)), false};
    }
  }

  /// Only a step or two touch main memory, which would lie idle during the others.
  void prefetch_share(int64_t step) const {
    for (const std::span<std::byte> block : std::span(next_blocks_).first(streams_)) {
      const size_t share = (block.size() / 64 / kernel_.steps.size() + 1) * 64;
      for (size_t at = step * share; at < std::min((step + 1) * share, block.size()); at += 64)
        __builtin_prefetch(&block[at], 0, 2);
    }
  }

  const FusedKernel& kernel_;
  const Cut& cut_;
  std::span<const Array> arrays_;
  Scratch memory_;
  ChainOperand* operands_;
  std::array<BlockReader, kMaxFusedArrays> readers_;
  std::array<std::span<std::byte>, kMaxFusedArrays> next_blocks_;
  std::bitset<kMaxFusedArrays> is_streamed_;
  size_t streams_ = 0;
};

}  // namespace

void run_fused(const FusedKernel& kernel, const Shape& shape, std::span<const Array> arrays) {
  const Loops<kMaxFusedArrays> loops(shape, arrays);
  // A row that is a little longer than a block is not cut.
  const int64_t row = loops.sizes.back();
  const int64_t size = kBlockBytes / kernel.widest_element;
  const Cut cut(loops, arrays, row > size && row * kernel.widest_element <= kMostBlockBytes ? row : size);
  const int64_t blocks = cut.count();
  const int64_t numel = shape.numel();
  const auto bytes_of = [&](size_t sum) {
    return detail::extent(shape, arrays[sum].strides) * element_size(arrays[sum].type);
  };

  // Each stretch of blocks has sums of its own, which are added up at the end.
  int64_t sum_bytes = 0;
  for (size_t i = kernel.first_sum; i < arrays.size(); ++i) sum_bytes += detail::ceil_div(bytes_of(i), 8) * 8;
  const int64_t stretches =
      sum_bytes == 0 ? blocks : std::clamp<int64_t>(std::min(blocks / 16, numel / 4 / sum_bytes), 1, 4096);
  const Scratch partial_sums(stretches * sum_bytes);
  std::array<std::byte*, kMaxFusedArrays> partial;
  auto* next = static_cast<std::byte*>(partial_sums.data());
  for (size_t i = kernel.first_sum; i < arrays.size(); ++i) {
    partial[i] =
        stretches == 1 ? arrays[i].data : std::exchange(next, next + stretches * detail::ceil_div(bytes_of(i), 8) * 8);
  }

  parallel_for(stretches, numel * kernel.cycles_per_8 / 8, [&](int64_t begin, int64_t end) {
    BlockRunner runner(kernel, cut, shape, arrays);
    std::array<std::byte*, kMaxFusedArrays> sums;
    const auto first_block = [&](int64_t stretch) {
      return stretches == blocks ? stretch : blocks * stretch / stretches;
    };
    Cut::Place place = cut.place_of(first_block(begin));
    for (int64_t stretch = begin; stretch < end; ++stretch) {
      for (size_t i = kernel.first_sum; i < arrays.size(); ++i) {
        const int64_t bytes = bytes_of(i);
        sums[i] = static_cast<std::byte*>(std::memset(partial[i] + stretch * bytes, 0, bytes));
      }
      for (int64_t left = first_block(stretch + 1) - first_block(stretch); left > 0; --left, place = cut.after(place))
        runner.run(place, sums);
    }
  });
  for (size_t i = kernel.first_sum; i < arrays.size() && stretches > 1; ++i) {
    reduce(Reduction::Sum, arrays[i].type, 1, stretches, bytes_of(i) / element_size(arrays[i].type), partial[i],
           arrays[i].data);
  }
}

}  // namespace backtape::kernels
