#include "apps/mnist/handwriting.h"

#include <backtape/autograd/ops.h>
#include <backtape/data/formats/pictures.h>

#include <algorithm>
#include <cmath>

namespace backtape::mnist {
namespace {

using namespace data;

constexpr int64_t kWorkingSide = 512;
constexpr double kFaintest = 0.06;  // of the full range; anything fainter is blank
constexpr double kInkLevel = 0.25;  // of the strongest ink; anything weaker is paper
constexpr double kStroke = 0.11;    // MNIST's strokes, as a share of a digit's size

double median(const Tensor& x) {
  std::vector<float> values = x.to_vector<float>();
  std::ranges::nth_element(values, values.begin() + std::ssize(values) / 2);
  return values[values.size() / 2];
}

/// The plane with its edges repeated outward.
Tensor extended(Tensor plane, int64_t by) {
  for (const int axis : {0, 1})
    plane = index_select(plane, axis, clamp(arange(-by, plane.size(axis) + by), 0, plane.size(axis) - 1));
  return plane;
}

/// Pools over every whole square of the given reach, one axis at a time.
Tensor slide(Tensor (*pool)(const Input&, SpatialSize, const PoolOptions&), const Tensor& plane, int64_t reach) {
  return pool(pool(plane, 2 * reach + 1, {.stride = 1}).mT(), 2 * reach + 1, {.stride = 1}).mT();
}

Tensor blurred(const Tensor& plane, int64_t reach) { return slide(avg_pool1d, extended(plane, reach), reach); }

/// How far each pixel stands out from the paper around it.
Tensor ink_of(const Tensor& picture) {
  Tensor opacity = picture[{Ellipsis, 3}];
  const Tensor is_solid = opacity > 0.9;
  const double solid_share = mean(is_solid).item();
  if (solid_share < 0.5) return opacity;

  // Strokes are the minority, so they skew the differences from a blur. The most skewed colour shows them
  // best.
  const int64_t reach = std::max<int64_t>(2, std::max(picture.size(0), picture.size(1)) / 6);
  Tensor best;
  double skew = 0;
  for (const Tensor& channel : unbind(picture[{Ellipsis, Slice(0, 3)}], 2)) {
    const Tensor plane = solid_share == 1 ? channel.contiguous() : where(is_solid, channel, median(channel[is_solid]));
    const double own = sum(pow(plane - blurred(plane, reach), 3)).item();
    if (!best.defined() || std::abs(own) > std::abs(skew)) std::tie(best, skew) = std::pair(plane, own);
  }
  // Closing the dark gaps that are narrower than the window leaves the paper, with its light and shadows.
  const Tensor dark_on_light = skew < 0 ? best : 1 - best;
  const Tensor paper = -slide(max_pool1d, -slide(max_pool1d, extended(dark_on_light, 2 * reach), reach), reach);
  return (paper - dark_on_light) / (skew < 0 ? maximum(paper, 0.3) : ones_like(paper));
}

struct Blot {
  std::vector<int64_t> pixels;
  double mass = 0;
  std::array<int64_t, 2> low = {INT64_MAX, INT64_MAX};
  std::array<int64_t, 2> high = {0, 0};  // one past the last

  int64_t size() const { return std::max(high[0] - low[0], high[1] - low[1]); }
  int64_t gap_to(const Blot& other) const {
    return std::max({low[0] - other.high[0], other.low[0] - high[0], low[1] - other.high[1], other.low[1] - high[1]});
  }
};

/// The connected patches of ink in a plane whose rim is empty.
std::vector<Blot> blots_of(const Tensor& ink) {
  std::vector<float> left = ink.to_vector<float>();
  const int64_t width = ink.size(1);
  std::vector<Blot> blots;
  for (int64_t start = 0; start < ink.numel(); ++start) {
    if (left[start] <= kInkLevel) continue;
    Blot& blot = blots.emplace_back();
    const auto take = [&](int64_t at) {
      if (left[at] <= kInkLevel) return;
      blot.mass += std::exchange(left[at], 0);
      blot.pixels.push_back(at);
      blot.low = {std::min(blot.low[0], at / width), std::min(blot.low[1], at % width)};
      blot.high = {std::max(blot.high[0], at / width + 1), std::max(blot.high[1], at % width + 1)};
    };
    take(start);
    for (size_t next = 0; next < blot.pixels.size(); ++next) {
      for (int64_t neighbour = 0; neighbour < 9; ++neighbour)
        take(blot.pixels[next] + (neighbour / 3 - 1) * width + neighbour % 3 - 1);
    }
  }
  return blots;
}

/// The heaviest patch with its broken-off parts, cropped, without specks. Undefined if specks are all there
/// is.
Tensor character_in(const Tensor& plane) {
  const Tensor ink = pad(plane, {1, 1, 1, 1});
  const std::vector<Blot> blots = blots_of(ink);
  if (blots.empty()) return {};
  const Blot& main = *std::ranges::max_element(blots, {}, &Blot::mass);
  if (main.size() < std::max<int64_t>(4, std::min(ink.size(0), ink.size(1)) / 50)) return {};
  const Tensor kept = zeros(ink.shape());
  Blot whole;
  for (const Blot& blot : blots) {
    if (blot.mass < main.mass / 25 || blot.gap_to(main) > main.size() / 2) continue;
    for (const int64_t at : blot.pixels) kept.mutable_data_ptr<float>()[at] = 1;
    for (const int axis : {0, 1}) {
      whole.low[axis] = std::min(whole.low[axis], blot.low[axis]);
      whole.high[axis] = std::max(whole.high[axis], blot.high[axis]);
    }
  }
  const Tensor soft_edged = ink * slide(max_pool1d, extended(kept, 1), 1);
  return soft_edged[{Slice(whole.low[0], whole.high[0]), Slice(whole.low[1], whole.high[1])}];
}

/// A pen's line would all but vanish at 20 pixels.
Tensor thickened(const Tensor& character) {
  const Tensor solid = pad((character > 0.5).to(kFloat32), {1, 1, 1, 1});
  const auto edges = [](const Tensor& x) { return sum(abs(x[Slice(1)] - x[Slice(0, -1)])).item(); };
  const double stroke = 2.5 * sum(solid).item() / std::max(edges(solid) + edges(solid.mT()), 1.0);
  const auto reach = static_cast<int64_t>(
      (kStroke * static_cast<double>(std::max(character.size(0), character.size(1))) - stroke) / 2);
  return reach < 1 ? character : slide(max_pool1d, pad(character, std::vector(4, 2 * reach)), reach);
}

/// The picture with its longer side at the given length.
Tensor fitted(const Tensor& picture, int64_t longest) {
  const double factor = static_cast<double>(longest) / static_cast<double>(std::max(picture.size(0), picture.size(1)));
  const auto scaled = [&](int64_t axis) {
    return std::max<int64_t>(1, std::llround(factor * static_cast<double>(picture.size(axis))));
  };
  return resized(picture, scaled(0), scaled(1));
}

}  // namespace

Tensor prepare_digit(const Tensor& picture, int64_t side, int64_t box) {
  require(picture.dim() == 3 && picture.size(2) == 4 && box > 0 && box <= side,
          "prepare_digit: cannot fit {} into {} of {} pixels", picture.shape(), box, side);
  const NoGradGuard no_grad;
  const int64_t longest = std::min(kWorkingSide, std::max(picture.size(0), picture.size(1)));
  Tensor ink = ink_of(fitted(picture, longest) / 255);
  if (longest >= 128) ink = blurred(ink, 1);
  ink = ink - median(ink);
  const double strongest = amax(ink).item();
  if (strongest < std::max(kFaintest, 12 * median(abs(ink)))) return {};
  const Tensor character = character_in(clamp(ink / (0.9 * strongest), 0, 1));
  if (!character.defined()) return {};

  Tensor small = fitted(thickened(character), box);
  small = small * (255 / amax(small).item());
  std::vector<int64_t> margins;
  for (const int axis : {1, 0}) {
    const double centre = (sum(sum(small, 1 - axis) * arange(small.size(axis))) / sum(small)).item();
    const int64_t room = side - small.size(axis);
    const int64_t before = std::clamp<int64_t>(std::llround(static_cast<double>(side) / 2 - centre), 0, room);
    margins.insert(margins.end(), {before, room - before});
  }
  return (pad(small, margins) + 0.5).to(kUInt8).contiguous();
}

}  // namespace backtape::mnist
