#pragma once

// The register tile that does the arithmetic of every matrix product.

#include <backtape/autograd/kernels/simd/pack.h>

namespace backtape::kernels::BACKTAPE_ISA {

inline constexpr int kRegisters = HWY_ARCH_X86 && HWY_TARGET >= HWY_AVX2 ? 16 : 32;
inline constexpr int kMaxTileRows = 8;
inline constexpr int kMaxTileVectors = 4;

/// The accumulators share the registers with the tile's shorter side and one vector of its longer one.
constexpr int tile_rows(int64_t vectors) {
  int rows = kMaxTileRows;
  while (rows * vectors + smaller(rows, vectors) + 1 > kRegisters) --rows;
  return rows;
}

/// How a tile finds its terms: evenly spaced, through offsets into `a`, or at listed depths only.
enum class Walk : std::uint8_t { Strided, Indexed, Listed };

template <class T>
struct Tile {
  const T* a[kMaxTileRows];  // the start of each row
  int64_t a_step;
  const int64_t* a_offsets;
  const uint8_t* listed;
  const T* b;
  int64_t b_step;
  T* c;
  int64_t c_step;
  const T* addend;  // the bias, c itself, or zeros
  int64_t addend_step;
  int64_t terms;
  int64_t columns;
};

template <class T, Walk kWalk, int kRows, int kVectors>
void multiply_tile(const Tile<T>& tile) {
  using P = Pack<T>;
  P sums[kRows][kVectors];
  const T* a[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    a[r] = tile.a[r];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[r][v] = 0;
  }
#pragma GCC unroll 2
  for (int64_t term = 0; term < tile.terms; ++term) {
    const int64_t k = kWalk == Walk::Listed ? tile.listed[term] : term;
    const int64_t offset = kWalk == Walk::Indexed ? tile.a_offsets[k] : k * tile.a_step;
    const T* const b = tile.b + k * tile.b_step;
    // The shorter side of the tile waits in registers while the longer one passes by.
    constexpr bool kHoldsA = kRows < kVectors;
    P held[kHoldsA ? kRows : kVectors];
    const auto from_a = [&](int r) { return P::splat(a[r][offset]); };
    const auto from_b = [&](int v) { return P::load(b + v * P::kLanes); };
#pragma GCC unroll 4
    for (int i = 0; i < (kHoldsA ? kRows : kVectors); ++i) held[i] = kHoldsA ? from_a(i) : from_b(i);
#pragma GCC unroll 8
    for (int j = 0; j < (kHoldsA ? kVectors : kRows); ++j) {
      const P passing = in_register(kHoldsA ? from_b(j) : from_a(j));
#pragma GCC unroll 4
      for (int i = 0; i < (kHoldsA ? kRows : kVectors); ++i) {
        P& sum = sums[kHoldsA ? i : j][kHoldsA ? j : i];
        sum = mul_add(held[i], passing, sum);
      }
    }
  }
  // Copies, because the compiler must assume that a vector store can change anything.
  T* const c = tile.c;
  const T* const addend = tile.addend;
  const int64_t c_step = tile.c_step;
  const int64_t addend_step = tile.addend_step;
  const int64_t last_lanes = tile.columns - (kVectors - 1) * P::kLanes;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int64_t lanes = v == kVectors - 1 ? last_lanes : P::kLanes;
      sums[r][v] = sums[r][v] + P::load(addend + r * addend_step + v * P::kLanes, lanes);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v].store(c + r * c_step + v * P::kLanes, v == kVectors - 1 ? last_lanes : P::kLanes);
    }
  }
}

/// Every size of tile that fits the registers, by [vectors - 1][rows - 1].
template <class T, Walk kWalk, int kMostRows = kMaxTileRows>
struct TileSet {
  void (*tiles[kMaxTileVectors][kMaxTileRows])(const Tile<T>&) = {};

  constexpr TileSet() { add<1, 1>(); }

  template <int kVectors, int kRows>
  constexpr void add() {
    tiles[kVectors - 1][kRows - 1] = multiply_tile<T, kWalk, kRows, kVectors>;
    if constexpr (kRows < smaller(kMostRows, tile_rows(kVectors))) {
      add<kVectors, kRows + 1>();
    } else if constexpr (kVectors < kMaxTileVectors) {
      add<kVectors + 1, 1>();
    }
  }
};

}  // namespace backtape::kernels::BACKTAPE_ISA
