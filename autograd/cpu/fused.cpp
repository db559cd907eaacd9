#include <backtape/autograd/cpu/blocks.h>
#include <backtape/autograd/cpu/fused.h>
#include <backtape/autograd/cpu/scratch.h>

#include <cstring>
#include <utility>

namespace backtape::kernels {
namespace {

using Cut = Blocks<kMaxFusedArrays>;

constexpr int64_t kBlockBytes = 2048;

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
  BlockRunner(const FusedKernel& kernel, const Cut& cut, std::span<const Array> arrays)
      : kernel_(kernel),
        cut_(cut),
        arrays_(arrays),
        memory_(static_cast<int64_t>(kernel.operand_count) * (kBufferBytes + 8)),
        operands_(static_cast<void**>(buffer(kernel.operand_count))) {
    for (size_t i = arrays.size(); i < kernel.operand_count; ++i) operands_[i] = buffer(i);
    operands_[0] = nullptr;
  }

  /// `sums_at` says how far each sum's memory has been moved.
  void run(const Cut::Place& place, std::span<const std::ptrdiff_t> sums_at) {
    const auto [rows, columns] = std::pair(place.rows, place.columns);
    for (size_t i = 1; i < kernel_.first_sum; ++i) {
      const Block block = cut_.of(i, place);
      operands_[i] = i < kernel_.first_output ? readers_[i].read(block, rows, columns, arrays_[i].type, buffer(i))
                     : is_contiguous(block, rows, columns) ? block.data
                                                           : buffer(i);
    }
    for (const auto& [function, result, from] : kernel_.steps) {
      const void* const inputs[] = {operands_[from[0]], operands_[from[1]], operands_[from[2]]};
      if (function.kernel != nullptr) {
        function.kernel(rows * columns, operands_[result], inputs, function.parameter);
        continue;
      }
      Block sums = cut_.of(result, place);
      sums.data = static_cast<std::byte*>(sums.data) + sums_at[result];
      add_into_sums(sums, rows, columns, arrays_[result].type, inputs[0], buffer(0));
    }
    for (size_t i = kernel_.first_output; i < kernel_.first_sum; ++i) {
      if (operands_[i] == buffer(i))
        of(arrays_[i].type).copy(rows, columns, cut_.of(i, place), {buffer(i), columns, 1});
    }
  }

 private:
  // The odd length keeps the buffers off each other's cache sets.
  static constexpr int64_t kBufferBytes = kBlockBytes + 64;
  void* buffer(size_t i) const { return static_cast<std::byte*>(memory_.data()) + i * kBufferBytes; }

  const FusedKernel& kernel_;
  const Cut& cut_;
  std::span<const Array> arrays_;
  Scratch memory_;
  void** operands_;
  std::array<BlockReader, kMaxFusedArrays> readers_;
};

}  // namespace

void run_fused(const FusedKernel& kernel, const Shape& shape, std::span<const Array> arrays) {
  const Loops<kMaxFusedArrays> loops(shape, arrays);
  const Cut cut(loops, arrays, kBlockBytes / kernel.widest_element);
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
  std::array<std::byte*, kMaxFusedArrays> partial{};
  auto* next = static_cast<std::byte*>(partial_sums.data());
  for (size_t i = kernel.first_sum; i < arrays.size(); ++i) {
    partial[i] =
        stretches == 1 ? arrays[i].data : std::exchange(next, next + stretches * detail::ceil_div(bytes_of(i), 8) * 8);
  }

  parallel_for(stretches, numel * kernel.cycles_per_8 / 8, [&](int64_t begin, int64_t end) {
    BlockRunner runner(kernel, cut, arrays);
    std::array<std::ptrdiff_t, kMaxFusedArrays> sums_at{};
    for (int64_t stretch = begin; stretch < end; ++stretch) {
      for (size_t i = kernel.first_sum; i < arrays.size(); ++i) {
        const int64_t bytes = bytes_of(i);
        sums_at[i] = static_cast<std::byte*>(std::memset(partial[i] + stretch * bytes, 0, bytes)) - arrays[i].data;
      }
      const auto first_block = [&](int64_t of_stretch) {
        return stretches == blocks ? of_stretch : blocks * of_stretch / stretches;
      };
      for (int64_t block = first_block(stretch), last = first_block(stretch + 1); block < last; ++block)
        runner.run(cut.place_of(block), sums_at);
    }
  });
  for (size_t i = kernel.first_sum; i < arrays.size() && stretches > 1; ++i) {
    reduce(Reduction::Sum, arrays[i].type, 1, stretches, bytes_of(i) / element_size(arrays[i].type), partial[i],
           arrays[i].data);
  }
}

}  // namespace backtape::kernels
