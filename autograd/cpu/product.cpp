#include <backtape/autograd/cpu/product.h>
#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/cpu/strided.h>
#include <backtape/autograd/parallel.h>

#include <algorithm>
#include <bit>
#include <tuple>

namespace backtape::kernels {
namespace {

using detail::ceil_div;

struct Range {
  int64_t begin;
  int64_t end;
};

/// The part of a product that lies in the given rows, columns and depths.
Product part_of(Product product, int64_t size, Range rows, Range columns, Range depths) {
  const auto advance = [size](Block& block, int64_t row, int64_t column) {
    block.data = static_cast<std::byte*>(block.data) + (row * block.row_stride + column * block.column_stride) * size;
  };
  if (product.row_offsets != nullptr) {
    product.row_offsets += rows.begin;
    product.column_offsets += depths.begin;
  } else {
    advance(product.a, rows.begin, depths.begin);
  }
  advance(product.b, depths.begin, columns.begin);
  advance(product.c, rows.begin, columns.begin);
  if (product.bias != nullptr) product.bias = static_cast<const std::byte*>(product.bias) + columns.begin * size;
  product.m = std::min(rows.end, product.m) - rows.begin;
  product.n = std::min(columns.end, product.n) - columns.begin;
  product.k = std::min(depths.end, product.k) - depths.begin;
  return product;
}

/// A small result of long sums, such as a weight gradient, is the sum of products over stretches of k.
void multiply_in_stretches(DType type, const Product& product, int64_t stretches, int64_t cycles) {
  const int64_t size = element_size(type);
  const int64_t area = product.m * product.n;
  const Scratch buffer((stretches + 1) * area * size);
  auto* const partials = static_cast<std::byte*>(buffer.data());
  parallel_for(stretches, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Range depths{product.k * i / stretches, product.k * (i + 1) / stretches};
      Product part = part_of(product, size, {0, product.m}, {0, product.n}, depths);
      part.c = {partials + i * area * size, product.n};
      if (i > 0) part.bias = nullptr;
      of(type).multiply(part);
    }
  });
  std::byte* const total = partials + stretches * area * size;
  reduce(Reduction::Sum, type, 1, stretches, area, partials, total);
  of(type).copy(product.m, product.n, product.c, {total, product.n});
}

/// A single column would leave most lanes of the tile idle. Returns false if there is no better way.
bool multiply_by_column(DType type, const Product& p) {
  if (p.row_offsets != nullptr || p.k < 16) return false;
  if (p.a.column_stride == 1 && p.b.row_stride == 1) {
    parallel_for(p.m, p.m * (p.k / 4 + 10), [&](int64_t begin, int64_t end) {
      of(type).multiply_vector(part_of(p, element_size(type), {begin, end}, {0, 1}, {0, p.k}));
    });
    return true;
  }
  if (p.m == 1 || p.a.row_stride != 1 || p.c.row_stride != 1 || p.bias != nullptr) return false;
  multiply(type, {.m = 1,
                  .n = p.m,
                  .k = p.k,
                  .a = p.b.transposed(),
                  .b = p.a.transposed(),
                  .c = {p.c.data, p.m},
                  .accumulates = p.accumulates,
                  .subtracts = p.subtracts});
  return true;
}

constexpr int64_t kColumnStep = 32;
constexpr int64_t kRowStep = 2;

/// How many parts down and across take least time. Each share reads its rows of a, and packs its columns of b.
std::pair<int64_t, int64_t> grid_for(int64_t m, int64_t n, int64_t shares) {
  constexpr int64_t kRowsWorthOfPacking = 20;
  std::pair<int64_t, int64_t> best;
  int64_t least = INT64_MAX;
  for (int64_t across = 1; across <= std::min(shares, ceil_div(n, kColumnStep)); ++across) {
    const int64_t rows = ceil_div(m, shares / across);
    const int64_t columns = ceil_div(ceil_div(n, kColumnStep), across) * kColumnStep;
    const int64_t cost = (rows + kRowsWorthOfPacking) * (columns + kRowsWorthOfPacking);
    if (cost < least) least = cost, best = {shares / across, across};
  }
  return best;
}

}  // namespace

void multiply(DType type, const Product& product) {
  const auto [m, n, k] = std::tuple(product.m, product.n, product.k);
  if (m == 0 || n == 0 || (n == 1 && multiply_by_column(type, product))) return;
  const int64_t cycles = product_cycles(type, m, n, k);
  if (cycles < 2 * detail::kCyclesPerShare) return of(type).multiply(product);

  constexpr int64_t kSmallResult = int64_t{128} * 128;
  if (k >= 512 && k >= 2 * std::max(m, n) && m * n <= kSmallResult && product.a.column_stride != 1 &&
      !product.accumulates) {
    const auto stretches = static_cast<int64_t>(std::bit_floor(static_cast<size_t>(k / 256)));
    return multiply_in_stretches(type, product, std::min<int64_t>(stretches, m * n <= 1024 ? 64 : 16), cycles);
  }

  const int64_t size = element_size(type);
  const int64_t column_steps = ceil_div(n, kColumnStep);
  const int64_t shares = std::min<int64_t>(get_num_threads(), cycles / detail::kCyclesPerShare);
  // With few threads, each keeps its rows from op to op unless b is the larger factor.
  const auto [down, across] = shares > 3                            ? grid_for(m, n, shares)
                              : n > m && column_steps >= 2 * shares ? std::pair<int64_t, int64_t>(1, shares)
                                                                    : std::pair<int64_t, int64_t>(shares, 1);
  if (down > 1 && across > 1) {
    parallel_for(down * across, cycles, [&, down = down, across = across](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const auto [row, column] = std::pair(i / across, i % across);
        of(type).multiply(
            part_of(product, size, {product.m * row / down, product.m * (row + 1) / down},
                    {column_steps * column / across * kColumnStep, column_steps * (column + 1) / across * kColumnStep},
                    {0, product.k}));
      }
    });
  } else if (across > 1) {
    parallel_for(column_steps, cycles, [&](int64_t begin, int64_t end) {
      of(type).multiply(part_of(product, size, {0, m}, {begin * kColumnStep, end * kColumnStep}, {0, k}));
    });
  } else {
    parallel_for(ceil_div(m, kRowStep), cycles, [&](int64_t begin, int64_t end) {
      of(type).multiply(part_of(product, size, {begin * kRowStep, end * kRowStep}, {0, n}, {0, k}));
    });
  }
}

}  // namespace backtape::kernels
