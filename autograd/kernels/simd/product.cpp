// Matrix products. One register tile does the arithmetic; the rest keeps its operands in cache.

#include <backtape/autograd/kernels/scratch.h>
#include <backtape/autograd/kernels/simd/pack.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

constexpr int kRegisters = HWY_ARCH_X86 && HWY_TARGET >= HWY_AVX2 ? 16 : 32;
constexpr int kMaxTileRows = 8;
constexpr int kMaxTileVectors = 4;
constexpr int64_t kMaxDepth = 320;           // a strip of `a` this deep stays in the first-level cache
constexpr int64_t kPackedBytes = 192 << 10;  // and this much of `b` in the second

/// The accumulators share the registers with one row of `b` and one element of `a`.
constexpr int tile_rows(int64_t vectors) {
  return static_cast<int>(smaller(kMaxTileRows, (kRegisters - vectors - 1) / vectors));
}

template <class T>
struct Tile {
  const T* a[kMaxTileRows];  // the start of each row
  int64_t a_step;
  const int64_t* a_offsets;  // replaces a_step, if set
  const T* b;
  int64_t b_step;
  T* c;
  int64_t c_step;
  const T* addend;  // the bias, c itself, or null
  int64_t addend_step;
  int64_t depth;
  int64_t columns;
};

template <class T, int kRows, int kVectors, bool kIndexed>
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
  const T* b = tile.b;
#pragma GCC unroll 2
  for (int64_t k = 0; k < tile.depth; ++k, b += tile.b_step) {
    const int64_t offset = kIndexed ? tile.a_offsets[k] : k * tile.a_step;
    P b_row[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) b_row[v] = P::load(b + v * P::kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const P factor = P::splat(a[r][offset]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] = mul_add(factor, b_row[v], sums[r][v]);
    }
  }
  // Copies, because the compiler must assume that a vector store can change anything.
  T* c = tile.c;
  const T* addend = tile.addend;
  const int64_t c_step = tile.c_step;
  const int64_t addend_step = tile.addend_step;
  const int64_t last_lanes = tile.columns - (kVectors - 1) * P::kLanes;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int64_t lanes = v == kVectors - 1 ? last_lanes : P::kLanes;
      if (addend != nullptr) sums[r][v] = sums[r][v] + P::load(addend + r * addend_step + v * P::kLanes, lanes);
      sums[r][v].store(c + r * c_step + v * P::kLanes, lanes);
    }
  }
}

/// Every size of tile that fits the registers, by [indexed][vectors - 1][rows - 1].
template <class T>
struct TileSet {
  void (*tiles[2][kMaxTileVectors][kMaxTileRows])(const Tile<T>&) = {};

  constexpr TileSet() { add<1, 1>(); }

  template <int kVectors, int kRows>
  constexpr void add() {
    tiles[0][kVectors - 1][kRows - 1] = multiply_tile<T, kRows, kVectors, false>;
    tiles[1][kVectors - 1][kRows - 1] = multiply_tile<T, kRows, kVectors, true>;
    if constexpr (kRows < tile_rows(kVectors)) {
      add<kVectors, kRows + 1>();
    } else if constexpr (kVectors < kMaxTileVectors) {
      add<kVectors + 1, 1>();
    }
  }
};

/// Multiplies block by block. Each element of c sums its terms in an order that depends on k alone.
template <class T>
class Multiplier {
 public:
  explicit Multiplier(const Product& product)
      : p_(product),
        vectors_(choose_vectors()),
        panel_width_(vectors_ * kLanes),
        block_depth_(p_.k <= kMaxDepth ? p_.k : steps(p_.k, steps(p_.k, kMaxDepth))),
        // Packing pays when several strips reuse a panel whose rows lie far apart.
        packs_all_(p_.b.column_stride != 1 || (p_.m > 2 * tile_rows(vectors_) && p_.b.row_stride > 64)) {}

  void run() const {
    if (!packs_all_ && p_.n % kLanes == 0) return run_blocks(p_.n, nullptr);
    const int64_t panel_bytes = larger(block_depth_, 16) * panel_width_ * int64_t{sizeof(T)};
    const int64_t panels = steps(p_.n, panel_width_);
    const int64_t block_panels = packs_all_ ? steps(panels, steps(panels * panel_bytes, kPackedBytes)) : panels;
    const Scratch packed((packs_all_ ? block_panels : 1) * panel_bytes);
    run_blocks(block_panels * panel_width_, static_cast<T*>(packed.data()));
  }

 private:
  static constexpr int64_t kLanes = Pack<T>::kLanes;
  static constexpr TileSet<T> kTiles{};

  struct Span {
    int64_t begin;
    int64_t size;
  };

  int64_t choose_vectors() const {
    const int64_t needed = steps(p_.n, kLanes);
    if (needed <= 3) return needed;
    return kRegisters == 32 || p_.m <= 2 ? kMaxTileVectors : 2;
  }

  void run_blocks(int64_t block_width, T* packed) const {
    for (int64_t column = 0; column < p_.n; column += block_width) {
      int64_t depth = 0;
      do {  // at least once, so that an empty sum still writes its result
        const Span columns{column, smaller(block_width, p_.n - column)};
        const Span depths{depth, smaller(block_depth_, p_.k - depth)};
        if (packed != nullptr) pack_b(columns, depths, packed);
        multiply_block(columns, depths, packed);
        depth += block_depth_;
      } while (depth < p_.k);
    }
  }

  T* b_at(int64_t depth, int64_t column) const {
    return static_cast<T*>(p_.b.data) + depth * p_.b.row_stride + column * p_.b.column_stride;
  }

  /// The tile loads whole vectors, so a panel that ends inside one is always packed.
  bool is_packed(int64_t width) const { return packs_all_ || width % kLanes != 0; }

  void pack_b(Span columns, Span depths, T* packed) const {
    for (int64_t j = 0; j < columns.size; j += panel_width_) {
      const int64_t width = smaller(panel_width_, columns.size - j);
      if (!is_packed(width)) continue;
      T* const panel = packs_all_ ? packed + j * depths.size : packed;
      if (width % kLanes != 0) {
        for (int64_t k = 0; k < depths.size; ++k) Pack<T>(0).store(panel + k * panel_width_ + width / kLanes * kLanes);
      }
      copy_block<T>(depths.size, width, {panel, panel_width_},
                    {b_at(depths.begin, columns.begin + j), p_.b.row_stride, p_.b.column_stride});
    }
  }

  void multiply_block(Span columns, Span depths, const T* packed) const {
    const bool indexed = p_.row_offsets != nullptr;
    const bool first = depths.begin == 0;
    // A transposed strip touches one cache line for each k, which is worth avoiding if many panels reuse it.
    const bool packs_a = !indexed && p_.a.column_stride > 16 && columns.size >= 8 * panel_width_;
    T packed_a[kMaxDepth * kMaxTileRows];
    const int64_t full_rows = tile_rows(vectors_);
    Tile<T> tile;
    tile.a_step = packs_a ? kMaxTileRows : p_.a.column_stride;
    tile.a_offsets = indexed ? p_.column_offsets + depths.begin : nullptr;
    tile.c_step = p_.c.row_stride;
    tile.addend_step = first ? 0 : p_.c.row_stride;
    tile.depth = depths.size;

    for (int64_t row = 0, rows = 0; row < p_.m; row += rows) {
      // The last two strips share their rows evenly, since a very low tile waits on its own sums.
      const int64_t left = p_.m - row;
      rows = left > full_rows && left < 2 * full_rows ? steps(left, 2) : smaller(left, full_rows);
      T* const a = static_cast<T*>(p_.a.data);
      T* const strip = indexed ? a : a + row * p_.a.row_stride + depths.begin * p_.a.column_stride;
      if (packs_a) {
        copy_block<T>(depths.size, smaller(kMaxTileRows, left), {packed_a, kMaxTileRows},
                      {strip, p_.a.column_stride, p_.a.row_stride});
      }
      for (int64_t r = 0; r < rows; ++r) {
        tile.a[r] = packs_a ? packed_a + r : strip + (indexed ? p_.row_offsets[row + r] : r * p_.a.row_stride);
      }
      for (int64_t j = 0; j < columns.size; j += panel_width_) {
        const int64_t column = columns.begin + j;
        tile.columns = smaller(panel_width_, columns.size - j);
        const bool from_packed = is_packed(tile.columns);
        tile.b = from_packed ? packed + (packs_all_ ? j * depths.size : 0) : b_at(depths.begin, column);
        tile.b_step = from_packed ? panel_width_ : p_.b.row_stride;
        tile.c = static_cast<T*>(p_.c.data) + row * p_.c.row_stride + column;
        const T* bias = p_.bias != nullptr ? static_cast<const T*>(p_.bias) + column : nullptr;
        tile.addend = first ? bias : tile.c;
        kTiles.tiles[indexed ? 1 : 0][steps(tile.columns, kLanes) - 1][rows - 1](tile);
      }
    }
  }

  const Product& p_;
  int64_t vectors_;
  int64_t panel_width_;
  int64_t block_depth_;
  bool packs_all_;
};

}  // namespace

void add_products(Table& table) {
  table.of[kFloat32].multiply = [](const Product& product) { Multiplier<float>(product).run(); };
  table.of[kFloat64].multiply = [](const Product& product) { Multiplier<double>(product).run(); };
}

}  // namespace backtape::kernels::BACKTAPE_ISA
