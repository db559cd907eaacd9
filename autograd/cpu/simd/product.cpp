// Matrix products. This file keeps the register tile's operands in cache.

#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/cpu/simd/sparsity.h>
#include <backtape/autograd/cpu/simd/tile.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

constexpr int64_t kPackedBytes = 192 << 10;  // this much of `b` stays in the second-level cache
constexpr int64_t kBandStrips = 8;           // of `a`, which pass each panel of `b` together
constexpr int64_t kUnpackedRows = 20;

/// Multiplies block by block. Each element of c sums its terms in an order that depends on k alone.
template <class T>
class Multiplier {
 public:
  explicit Multiplier(const Product& product)
      : p_(product),
        sparse_(product.panel_step == 0 && is_sparse<T>(product)),
        vectors_(choose_vectors()),
        panel_width_(vectors_ * kLanes),
        block_depth_(p_.k <= kMaxDepth ? p_.k : steps(p_.k, steps(p_.k, kMaxDepth))),
        // Packing pays when several strips reuse a panel whose rows lie far apart.
        packs_all_(p_.b.column_stride != 1 || (p_.m > kUnpackedRows && p_.b.row_stride > 64)) {}

  void run() const {
    if (p_.panel_step != 0 || (!packs_all_ && p_.n % kLanes == 0)) return run_blocks(p_.n, nullptr);
    const int64_t panel_bytes = larger(block_depth_, 16) * panel_width_ * int64_t{sizeof(T)};
    const int64_t panels = steps(p_.n, panel_width_);
    const int64_t block_panels = packs_all_ ? steps(panels, steps(panels * panel_bytes, kPackedBytes)) : panels;
    const Scratch packed((packs_all_ ? block_panels : 1) * panel_bytes);
    run_blocks(block_panels * panel_width_, static_cast<T*>(packed.data()));
  }

  static void pack(int64_t k, int64_t n, Block b, void* panels) {
    const Product product{.n = n, .k = k, .b = b, .panel_step = 1};
    Multiplier packer(product);
    packer.packs_all_ = true;
    packer.pack_b({0, n}, {0, k}, static_cast<T*>(panels));
  }

 private:
  static constexpr int64_t kLanes = Pack<T>::kLanes;
  static constexpr int64_t kPackedRows = larger(kMaxTileRows, kLanes);
  static constexpr TileSet<T, Walk::Strided> kStrided{};
  static constexpr TileSet<T, Walk::Indexed> kIndexed{};
  static constexpr TileSet<T, Walk::Marked, kSparseRows> kMarked{};
  static constexpr T kZeros[kMaxTileVectors * kLanes] = {};

  struct Span {
    int64_t begin;
    int64_t size;
  };

  int64_t choose_vectors() const {
    const int64_t needed = steps(p_.n, kLanes);
    if (p_.panel_step != 0) return kPanelVectors;
    if (needed <= 3) return needed;
    return p_.m <= 2 || sparse_ ? kMaxTileVectors : kPanelVectors;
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

  /// Copies rows into panels that start `jump` columns apart, a few rows at a time, so that it reads memory in order.
  /// A panel's rows are filled up to whole vectors with zeros.
  static void pack_panels(const T* from, int64_t from_step, int64_t depth, int64_t columns, int64_t jump, T* to,
                          int64_t width) {
    constexpr int64_t kRows = 8;
    for (int64_t first = 0; first < depth; first += kRows) {
      const int64_t last = smaller(first + kRows, depth);
      T* panel = to;
      for (int64_t j = 0; j < columns; j += jump, panel += depth * width) {
        for_each_pack<T>(smaller(width, columns - j), [&](int64_t i, int64_t lanes) {
#pragma GCC unroll 8
          for (int64_t k = first; k < last; ++k)
            Pack<T>::load(from + k * from_step + j + i, lanes).store(panel + k * width + i);
        });
      }
    }
  }

  void pack_b(Span columns, Span depths, T* packed) const {
    if (p_.b.column_stride == 1) {
      const int64_t skipped = packs_all_ ? 0 : columns.size / panel_width_ * panel_width_;
      return pack_panels(b_at(depths.begin, columns.begin + skipped), p_.b.row_stride, depths.size,
                         columns.size - skipped, panel_width_, packed, panel_width_);
    }
    for (int64_t j = 0; j < columns.size; j += panel_width_, packed += depths.size * panel_width_) {
      const int64_t width = smaller(panel_width_, columns.size - j);
      for (int64_t k = 0; k < depths.size && width % kLanes != 0; ++k) {
        Pack<T>(0).store(packed + k * panel_width_ + width / kLanes * kLanes);
      }
      copy_block<T>(depths.size, width, {packed, panel_width_},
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
    const auto& by_size = skips ? kMarked.tiles : indexed ? kIndexed.tiles : kStrided.tiles;
    // A transposed strip touches one cache line for each k, which is worth avoiding if many panels reuse it.
    const bool packs_a =
        !indexed && !skips && p_.a.row_stride == 1 && p_.a.column_stride > 16 && columns.size >= 4 * panel_width_;
    const bool is_first = depths.begin == 0 && !p_.accumulates;
    const int64_t full_rows = skips ? kSparseRows : tile_rows(vectors_);
    const int64_t most_strips = skips ? Marks<T>::kStrips : columns.size <= panel_width_ ? p_.m : kBandStrips;
    Marks<T> marks;
    const Scratch packed_a(packs_a ? kBandStrips * depths.size * kPackedRows * int64_t{sizeof(T)} : 0);

    Tiles<T> tiles;
    tiles.depth = depths.size;
    tiles.sign = p_.subtracts ? -1 : 1;
    tiles.marks = marks.strips;
    tiles.c_step = p_.c.row_stride;
    tiles.addend_step = is_first ? 0 : tiles.c_step;
    for (int64_t row = 0, rows = 0; row < p_.m; row += rows * tiles.count) {
      // The last two strips share their rows evenly, since a tile of very few rows is bound by latency.
      const int64_t left = p_.m - row;
      rows = left > full_rows && left < 2 * full_rows ? (left + 1) / 2 : smaller(left, full_rows);
      tiles.count = left < 2 * full_rows ? 1 + static_cast<int>(left == 2 * rows && !skips)
                                         : smaller(most_strips, (left - (left % rows == 0 ? 0 : rows)) / rows);
      point_at_a(tiles, row, rows, depths.begin);
      if (skips) marks.find(tiles.a, rows * tiles.count, depths.size, p_.a);
      if (packs_a) pack_a(tiles, rows, static_cast<T*>(packed_a.data()));
      for (int64_t j = 0; j < columns.size; j += panel_width_) {
        const int64_t column = columns.begin + j;
        tiles.columns = smaller(panel_width_, columns.size - j);
        point_at_b(tiles, depths, column, packed + (packed != nullptr && packs_all_ ? j * depths.size : 0));
        tiles.c = static_cast<T*>(p_.c.data) + row * tiles.c_step + column;
        tiles.addend = !is_first ? tiles.c : p_.bias != nullptr ? static_cast<const T*>(p_.bias) + column : kZeros;
        by_size[steps(tiles.columns, kLanes) - 1][rows - 1](tiles);
      }
    }
  }

  void point_at_b(Tiles<T>& tiles, Span depths, int64_t column, const T* packed) const {
    if (p_.panel_step != 0)
      packed = static_cast<const T*>(p_.b.data) + column / panel_width_ * p_.panel_step + depths.begin * panel_width_;
    const bool from_packed = p_.panel_step != 0 || is_packed(tiles.columns);
    tiles.b = from_packed ? packed : b_at(depths.begin, column);
    tiles.b_step = from_packed ? panel_width_ : p_.b.row_stride;
  }

  void point_at_a(Tiles<T>& tiles, int64_t row, int64_t rows, int64_t depth) const {
    tiles.a = static_cast<const T*>(p_.a.data);
    if (p_.row_offsets != nullptr) {
      tiles.row_offsets = p_.row_offsets + row;
      tiles.depth_offsets = p_.column_offsets + depth;
      return;
    }
    tiles.a += row * p_.a.row_stride + depth * p_.a.column_stride;
    tiles.a_strip_step = rows * p_.a.row_stride;
    tiles.a_row_step = p_.a.row_stride;
    tiles.a_step = p_.a.column_stride;
  }

  static void pack_a(Tiles<T>& tiles, int64_t rows, T* packed) {
    pack_panels(tiles.a, tiles.a_step, tiles.depth, rows * tiles.count, rows, packed, kPackedRows);
    tiles.a = packed;
    tiles.a_strip_step = tiles.depth * kPackedRows;
    tiles.a_step = kPackedRows;
  }

  const Product& p_;
  bool sparse_;
  int64_t vectors_;
  int64_t panel_width_;
  int64_t block_depth_;
  bool packs_all_;
};

template <class T>
[[gnu::flatten]] void multiply_vector(const Product& product) {
  const Product p = product;
  for (int64_t row = 0; row < p.m; ++row) {
    const T* const a = static_cast<const T*>(p.a.data) + row * p.a.row_stride;
    const Pack<T> sum = row_sum<T>(p.k, [&](int64_t i, int64_t lanes) {
      return Pack<T>::load(a + i, lanes) * Pack<T>::load(static_cast<const T*>(p.b.data) + i, lanes);
    });
    T& c = static_cast<T*>(p.c.data)[row * p.c.row_stride];
    c = (p.subtracts ? -sum : sum).first_lane() + (p.accumulates       ? c
                                                   : p.bias != nullptr ? *static_cast<const T*>(p.bias)
                                                                       : 0);
  }
}

/// Up to 4 × 4 elements, for which the tile would take longer to set up than to run. It rounds as the tile does.
template <class T>
[[gnu::flatten]] void multiply_tiny(const Product& p) {
  using P = Pack<T>;
  const auto at = [](const Block& x, int64_t row, int64_t column) -> T& {
    return static_cast<T*>(x.data)[row * x.row_stride + column * x.column_stride];
  };
  for (int64_t i = 0; i < p.m; ++i) {
    for (int64_t j = 0; j < p.n; ++j) {
      P sum = 0;
      for (int64_t k = 0; k < p.k; ++k) sum = mul_add(P::splat(at(p.a, i, k)), P::splat(at(p.b, k, j)), sum);
      T& c = static_cast<T*>(p.c.data)[i * p.c.row_stride + j];
      c = (p.subtracts ? -sum : sum).first_lane() + (p.accumulates       ? c
                                                     : p.bias != nullptr ? static_cast<const T*>(p.bias)[j]
                                                                         : 0);
    }
  }
}

template <class T>
void add_products_for(Kernels& kernels) {
  kernels.multiply = [](const Product& product) {
    const bool is_tiny =
        product.m <= 4 && product.n <= 4 && product.k <= 4 && product.row_offsets == nullptr && product.panel_step == 0;
    is_tiny ? multiply_tiny<T>(product) : Multiplier<T>(product).run();
  };
  kernels.multiply_vector = multiply_vector<T>;
  kernels.panel_width = kPanelVectors * Pack<T>::kLanes;
  kernels.pack = Multiplier<T>::pack;
}

}  // namespace

void add_products(Table& table) {
  add_products_for<float>(table.of[kFloat32]);
  add_products_for<double>(table.of[kFloat64]);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
