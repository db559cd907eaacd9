// Matrix products. This file keeps the register tile's operands in cache.

#include <backtape/autograd/kernels/scratch.h>
#include <backtape/autograd/kernels/simd/sparsity.h>
#include <backtape/autograd/kernels/simd/tile.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

constexpr int64_t kMaxDepth = 256;           // a strip of `a` this deep stays in the first-level cache
constexpr int64_t kPackedBytes = 192 << 10;  // and this much of `b` in the second
constexpr int64_t kUnpackedRows = 20;

/// Multiplies block by block. Each element of c sums its terms in an order that depends on k alone.
template <class T>
class Multiplier {
 public:
  explicit Multiplier(const Product& product)
      : p_(product),
        sparse_(is_sparse<T>(product)),
        vectors_(choose_vectors()),
        panel_width_(vectors_ * kLanes),
        block_depth_(p_.k <= kMaxDepth ? p_.k : steps(p_.k, steps(p_.k, kMaxDepth))),
        // Packing pays when several strips reuse a panel whose rows lie far apart.
        packs_all_(p_.b.column_stride != 1 || (p_.m > kUnpackedRows && p_.b.row_stride > 64)) {}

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
  static constexpr TileSet<T, Walk::Strided> kStrided{};
  static constexpr TileSet<T, Walk::Indexed> kIndexed{};
  static constexpr TileSet<T, Walk::Listed, kSparseRows> kListed{};
  static constexpr T kZeros[kMaxTileVectors * kLanes] = {};

  struct Span {
    int64_t begin;
    int64_t size;
  };

  int64_t choose_vectors() const {
    const int64_t needed = steps(p_.n, kLanes);
    if (needed <= 3) return needed;
    return kRegisters == 32 || p_.m <= 2 || sparse_ ? kMaxTileVectors : 2;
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

  bool b_is_finite(Span columns, Span depths, const T* packed) const {
    if (!packs_all_) return is_finite(b_at(depths.begin, columns.begin), depths.size, columns.size, p_.b.row_stride);
    const int64_t whole = columns.size / panel_width_ * panel_width_;
    return is_finite(packed, 1, whole * depths.size, 0) &&
           is_finite(packed + whole * depths.size, depths.size, columns.size - whole, panel_width_);
  }

  void multiply_block(Span columns, Span depths, const T* packed) const {
    const bool indexed = p_.row_offsets != nullptr;
    const bool skips = sparse_ && b_is_finite(columns, depths, packed);
    const auto& tiles = skips ? kListed.tiles : indexed ? kIndexed.tiles : kStrided.tiles;
    T* const a = static_cast<T*>(p_.a.data) + (indexed ? 0 : depths.begin * p_.a.column_stride);
    TermFinder<T, kMaxDepth> finder(a, p_.m, depths.size, p_.a);
    // A transposed strip touches one cache line for each k, which is worth avoiding if many panels reuse it.
    const bool packs_a = !indexed && !skips && p_.a.column_stride > 16 && columns.size >= 8 * panel_width_;
    T packed_a[kMaxDepth * kMaxTileRows];
    const int64_t full_rows = skips ? kSparseRows : tile_rows(vectors_);

    Tile<T> tile;
    tile.a_step = packs_a ? kMaxTileRows : p_.a.column_stride;
    tile.a_offsets = indexed ? p_.column_offsets + depths.begin : nullptr;
    tile.listed = finder.listed();
    for (int64_t row = 0, rows = 0; row < p_.m; row += rows) {
      // The last two strips share their rows evenly, since a very low tile waits on its own sums.
      const int64_t left = skips ? smaller(p_.m - row, finder.kBand - row % finder.kBand) : p_.m - row;
      rows = left > full_rows && left < 2 * full_rows ? steps(left, 2) : smaller(left, full_rows);
      if (packs_a) {
        copy_block<T>(depths.size, smaller(kMaxTileRows, left), {packed_a, kMaxTileRows},
                      {a + row * p_.a.row_stride, p_.a.column_stride, p_.a.row_stride});
      }
      for (int64_t r = 0; r < rows; ++r) {
        tile.a[r] = packs_a ? packed_a + r : a + (indexed ? p_.row_offsets[row + r] : (row + r) * p_.a.row_stride);
      }
      tile.terms = skips ? finder.find(row, rows) : depths.size;
      if (tile.terms == 0 && depths.begin > 0) continue;
      for (int64_t j = 0; j < columns.size; j += panel_width_) {
        tile.columns = smaller(panel_width_, columns.size - j);
        const bool from_packed = is_packed(tile.columns);
        tile.b = from_packed ? packed + (packs_all_ ? j * depths.size : 0) : b_at(depths.begin, columns.begin + j);
        tile.b_step = from_packed ? panel_width_ : p_.b.row_stride;
        aim(tile, row, columns.begin + j, depths.begin == 0 && !p_.accumulates);
        tiles[steps(tile.columns, kLanes) - 1][rows - 1](tile);
      }
    }
  }

  HWY_INLINE void aim(Tile<T>& tile, int64_t row, int64_t column, bool is_first_block) const {
    tile.c = static_cast<T*>(p_.c.data) + row * p_.c.row_stride + column;
    tile.c_step = p_.c.row_stride;
    const T* const bias = p_.bias != nullptr ? static_cast<const T*>(p_.bias) + column : kZeros;
    tile.addend = is_first_block ? bias : tile.c;
    tile.addend_step = is_first_block ? 0 : tile.c_step;
  }

  const Product& p_;
  bool sparse_;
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
