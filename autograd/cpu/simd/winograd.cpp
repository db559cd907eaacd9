// Each map is one along a line, applied down and then across. Vectors run over channels.

#include <backtape/autograd/cpu/simd/tile.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

template <WinogradMap kMap>
struct LineMap {
  using P = Pack<float>;
  using enum WinogradMap;
  static constexpr bool kGoesBack = kMap == ToResult || kMap == ToWeight;
  static constexpr int kSide = kMap == FromInput ? 4 : kMap == FromWeight || kMap == ToWeight ? 3 : 2;
  static constexpr int kIn = kGoesBack ? 4 : kSide;
  static constexpr int kOut = kGoesBack ? kSide : 4;

  /// Gives each output to `put(index, value)`. The last two are the transposes of the two before them.
  static HWY_INLINE void apply(P a, P b, P c, P d, const auto& put) {
    if constexpr (kMap == FromInput) put(0, a - c), put(1, b + c), put(2, c - b), put(3, b - d);
    if constexpr (kMap == FromWeight) put(0, a), put(1, 0.5 * (a + c + b)), put(2, 0.5 * (a + c - b)), put(3, c);
    if constexpr (kMap == ToResult) put(0, a + b + c), put(1, b - c - d);
    if constexpr (kMap == ToWeight) put(0, a + 0.5 * (b + c)), put(1, 0.5 * (b - c)), put(2, 0.5 * (b + c) + d);
    if constexpr (kMap == FromGradient) put(0, a), put(1, a + b), put(2, a - b), put(3, -b);
  }
};

template <WinogradMap kMap>
[[gnu::flatten]] bool map_patch(const WinogradPatch& patch) {
  using P = Pack<float>;
  using Line = LineMap<kMap>;
  constexpr int64_t kPanel = kPanelVectors * P::kLanes;
  const int64_t position_step = patch.position_step;
  P faults = 0;  // x − x is +0 unless x is NaN or infinite
  for_each_pack<float>(patch.count, [&](int64_t channel, int64_t lanes) {
    // The positions have room for whole vectors.
    float* const positions = patch.positions + channel / kPanel * patch.panel_step + channel % kPanel;
    const auto get = [&](int row, int column) -> P {
      if (row >= Line::kIn) return 0;
      return Line::kGoesBack ? P::load(positions + (4 * row + column) * position_step)
                             : P::load(patch.pixels[Line::kSide * row + column] + channel, lanes);
    };
    P half[Line::kOut][4] = {};
#pragma GCC unroll 4
    for (int column = 0; column < Line::kIn; ++column) {
      Line::apply(get(0, column), get(1, column), get(2, column), get(3, column),
                  [&](int row, P value) { half[row][column] = value; });
    }
    const P bias = patch.bias != nullptr && Line::kGoesBack ? P::load(patch.bias + channel, lanes) : P(0);
#pragma GCC unroll 4
    for (int row = 0; row < Line::kOut; ++row) {
      Line::apply(half[row][0], half[row][1], half[row][2], half[row][3], [&](int column, P value) {
        if (!Line::kGoesBack) return value.store(positions + (4 * row + column) * position_step);
        faults = hn::Or(faults.raw, where(P::first(lanes), value - value, 0).raw);
        (value + bias).store(patch.pixels[Line::kSide * row + column] + channel, lanes);
      });
    }
  });
  return (faults == 0).all();
}

}  // namespace

void add_winograd(Table& table) {
  using enum WinogradMap;
  auto& maps = table.of[kFloat32].winograd;
  maps[FromInput] = map_patch<FromInput>;
  maps[FromWeight] = map_patch<FromWeight>;
  maps[FromGradient] = map_patch<FromGradient>;
  maps[ToResult] = map_patch<ToResult>;
  maps[ToWeight] = map_patch<ToWeight>;
}

}  // namespace backtape::kernels::BACKTAPE_ISA
