#pragma once

// The register tile that does the arithmetic of every matrix product.

#include <backtape/autograd/cpu/simd/pack.h>

namespace backtape::kernels::BACKTAPE_ISA {

inline constexpr int kRegisters = HWY_ARCH_X86 && HWY_TARGET >= HWY_AVX2 ? 16 : 32;
inline constexpr int kMaxTileRows = 8;
inline constexpr int kMaxTileVectors = 4;
inline constexpr int64_t kMaxDepth = 256;  // a panel of `b` this deep stays in the first-level cache

/// The vectors across a tile that is free to choose.
inline constexpr int kPanelVectors = kRegisters == 32 ? kMaxTileVectors : 2;

/// The accumulators share the registers with the tile's shorter side and one vector of its longer one.
constexpr int tile_rows(int64_t vectors) {
  int rows = kMaxTileRows;
  while (rows * vectors + smaller(rows, vectors) + 1 > kRegisters) --rows;
  return rows;
}

/// How a tile finds its terms: evenly spaced, through offsets into `a`, or at marked depths only.
enum class Walk : std::uint8_t { Strided, Indexed, Marked };

using DepthBits = uint64_t[kMaxDepth / 64];

/// Tiles of one size, one below the other. Each multiplies a strip of `a` by the same panel of `b`.
template <class T>
struct Tiles {
  int64_t count;
  int64_t depth;
  int64_t columns;
  const T* a;
  int64_t a_strip_step;
  int64_t a_row_step;
  int64_t a_step;
  const int64_t* row_offsets;
  const int64_t* depth_offsets;
  const DepthBits* marks;
  const T* b;
  int64_t b_step;
  T* c;
  int64_t c_step;
  const T* addend;  // the bias, c itself, or zeros
  int64_t addend_step;
  T sign;  // of the product
};

template <class T, Walk kWalk, int kRows, int kVectors>
HWY_INLINE void add_terms(const Tiles<T>& tiles, int64_t strip, Pack<T> (&sums)[kRows][kVectors]) {
  using P = Pack<T>;
  const T* a[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    a[r] = tiles.a + (kWalk == Walk::Indexed ? tiles.row_offsets[strip * kRows + r]
                                             : strip * tiles.a_strip_step + r * tiles.a_row_step);
  }
  const auto add_term = [&](int64_t k) {
    const int64_t offset = kWalk == Walk::Indexed ? tiles.depth_offsets[k] : k * tiles.a_step;
    const T* const b = tiles.b + k * tiles.b_step;
    // The shorter side's operands stay in registers, and the longer side's are loaded one at a time.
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
  };
  if constexpr (kWalk == Walk::Marked) {
    for (int64_t first = 0; first < tiles.depth; first += 64) {
      for (uint64_t bits = tiles.marks[strip][first / 64]; bits != 0; bits &= bits - 1)
        add_term(first + __builtin_ctzll(bits));
    }
  } else {
#pragma GCC unroll 2
    for (int64_t k = 0; k < tiles.depth; ++k) add_term(k);
  }
}

/// Stops the compiler from working out every row's address beforehand, and spilling them.
template <class T>
HWY_INLINE void advance(T*& pointer, int64_t step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

/// Calls `body(row, vector)`, unrolled, so that the sums stay in registers.
template <int kRows, int kVectors, class Body>
HWY_INLINE void for_each_sum(const Body& body) {
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) body(r, v);
  }
}

template <class T, Walk kWalk, int kRows, int kVectors>
[[gnu::flatten]] void multiply_tiles(const Tiles<T>& tiles) {
  using P = Pack<T>;
  T* c = tiles.c;
  const T* addend = tiles.addend;
  for (int64_t strip = 0; strip < tiles.count; ++strip) {
    P sums[kRows][kVectors];
    for_each_sum<kRows, kVectors>([&](int r, int v) { sums[r][v] = 0; });
    add_terms<T, kWalk>(tiles, strip, sums);
    // Copies, because the compiler must assume that a vector store can change anything.
    const int64_t c_step = tiles.c_step;
    const int64_t addend_step = tiles.addend_step;
    const P sign = P::splat(tiles.sign);
    const auto finish = [&](int64_t last_lanes) {
      const auto lanes = [&](int v) { return v == kVectors - 1 ? last_lanes : P::kLanes; };
      for_each_sum<kRows, kVectors>([&](int r, int v) {
        sums[r][v] = mul_add(sums[r][v], sign, P::load(addend + v * P::kLanes, lanes(v)));
        if (v == kVectors - 1) advance(addend, addend_step);
      });
      for_each_sum<kRows, kVectors>([&](int r, int v) {
        sums[r][v].store(c + v * P::kLanes, lanes(v));
        if (v == kVectors - 1) advance(c, c_step);
      });
    };
    // A constant count compiles the common case without branches.
    const int64_t left = tiles.columns - (kVectors - 1) * P::kLanes;
    left >= P::kLanes ? finish(P::kLanes) : finish(left);
  }
}

/// Every size of tile that fits the registers, by [vectors - 1][rows - 1].
template <class T, Walk kWalk, int kMostRows = kMaxTileRows>
struct TileSet {
  void (*tiles[kMaxTileVectors][kMaxTileRows])(const Tiles<T>&) = {};

  constexpr TileSet() { add<1, 1>(); }

  template <int kVectors, int kRows>
  constexpr void add() {
    tiles[kVectors - 1][kRows - 1] = multiply_tiles<T, kWalk, kRows, kVectors>;
    if constexpr (kRows < smaller(kMostRows, tile_rows(kVectors))) {
      add<kVectors, kRows + 1>();
    } else if constexpr (kVectors < kMaxTileVectors) {
      add<kVectors + 1, 1>();
    }
  }
};

}  // namespace backtape::kernels::BACKTAPE_ISA
