#include <backtape/autograd/cpu/product.h>
#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/cpu/strided.h>
#include <backtape/autograd/cpu/winograd.h>

#include <atomic>
#include <cstring>
#include <numeric>

namespace backtape::kernels {
namespace {

using detail::ceil_div;

constexpr int64_t kPositions = 16;
/// Channels are shared out in steps of this, which is a whole number of panels.
constexpr int64_t kChannelStep = 64;

int64_t rounded_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

/// A matrix for each position, as rows or as packed panels.
class Matrices {
 public:
  Matrices(int64_t rows, int64_t columns, bool is_packed)
      : panel_(of(kFloat32).panel_width),
        // The odd steps keep the rows and the positions off each other's cache sets.
        row_step_(is_packed ? panel_ : rounded_up(columns, 32) + 16),
        panel_step_(is_packed ? rows * panel_ : panel_),
        position_step_(rounded_up(rows * (is_packed ? rounded_up(columns, panel_) : row_step_), 32) + 16),
        memory_(kPositions * position_step_ * int64_t{sizeof(float)}) {}

  Block at(int64_t position, int64_t row = 0, int64_t column = 0) const {
    return {static_cast<float*>(memory_.data()) + position * position_step_ + row * row_step_ +
                column / panel_ * panel_step_,
            row_step_};
  }
  int64_t panel_step() const { return panel_step_; }
  /// Points a patch at `count` channels of a row.
  void point(WinogradPatch& patch, int64_t row, int64_t column, int64_t count) const {
    patch.positions = static_cast<float*>(at(0, row, column).data);
    patch.position_step = position_step_, patch.panel_step = panel_step_, patch.count = count;
  }

 private:
  int64_t panel_, row_step_, panel_step_, position_step_;
  Scratch memory_;
};

/// The 2 × 2 patches of a batch of results, in row-major order.
class Patches {
 public:
  explicit Patches(const Images& results)
      : results_(results), down_(ceil_div(results.height, 2)), across_(ceil_div(results.width, 2)) {}
  int64_t count() const { return results_.count * down_ * across_; }

  /// Maps patches [first, first + count) of some channels of `images` to or from the rows of `matrices`.
  bool map(WinogradMap kind, const Images& images, int64_t first, int64_t count, int64_t channel, int64_t channels,
           const Matrices& matrices, const float* bias = nullptr) const {
    const int64_t side = kind == WinogradMap::FromInput ? 4 : 2;
    const int64_t top = (images.height - results_.height - side + 2) / 2;
    const int64_t left = (images.width - results_.width - side + 2) / 2;
    // Outside the image it reads zeros, and writes to no purpose.
    const Scratch outside(channels * int64_t{sizeof(float)});
    std::memset(outside.data(), 0, channels * sizeof(float));
    const auto kernel = of(kFloat32).winograd[kind];
    WinogradPatch patch{};
    patch.bias = bias;
    bool is_finite = true;
    for (int64_t i = 0, x = first % across_, y = first / across_ % down_, image = first / across_ / down_; i < count;
         ++i) {
      for (int64_t row = 2 * y + top, at = 0; row < 2 * y + top + side; ++row) {
        for (int64_t column = 2 * x + left; column < 2 * x + left + side; ++column) {
          const bool is_inside = row >= 0 && row < images.height && column >= 0 && column < images.width;
          patch.pixels[at++] =
              is_inside
                  ? images.data + ((image * images.height + row) * images.width + column) * images.channels + channel
                  : static_cast<float*>(outside.data());
        }
      }
      matrices.point(patch, i, 0, channels);
      is_finite &= kernel(patch);
      if (++x == across_) x = 0, ++y;
      if (y == down_) y = 0, ++image;
    }
    return is_finite;
  }

 private:
  const Images& results_;
  int64_t down_, across_;
};

/// Maps a block of the weights to or from one of `matrices` that starts at a row and a column.
bool map_weights(WinogradMap kind, const Taps& taps, int64_t first_in, int64_t ins, int64_t first_out, int64_t outs,
                 const Matrices& matrices, int64_t row, int64_t column) {
  const Taps block = {taps.data + first_in * taps.in_step + first_out * taps.out_step, taps.tap_step, taps.in_step,
                      taps.out_step};
  if (taps.out_step != 1) {
    const Scratch turned(9 * ins * outs * int64_t{sizeof(float)});
    const Taps adjacent = {static_cast<float*>(turned.data()), ins * outs, outs, 1};
    for (int64_t tap = 0; tap < 9; ++tap) {
      of(kFloat32).copy(ins, outs, {adjacent.data + tap * adjacent.tap_step, outs},
                        {block.data + tap * block.tap_step, block.in_step, block.out_step});
    }
    return map_weights(kind, adjacent, 0, ins, 0, outs, matrices, row, column);
  }
  WinogradPatch patch{};
  bool is_finite = true;
  for (int64_t in = 0; in < ins; ++in) {
    for (int64_t tap = 0; tap < 9; ++tap) patch.pixels[tap] = block.data + tap * block.tap_step + in * block.in_step;
    matrices.point(patch, row + in, column, outs);
    is_finite &= of(kFloat32).winograd[kind](patch);
  }
  return is_finite;
}

/// The least multiple of `step` at which `count` falls into at most `parts` parts.
int64_t part_size(int64_t count, int64_t parts, int64_t step) { return rounded_up(ceil_div(count, parts), step); }

}  // namespace

bool suits_winograd(int64_t in_channels, int64_t out_channels, int64_t height, int64_t width) {
  constexpr int64_t kLeastChannels = 32;
  return std::min(in_channels, out_channels) >= kLeastChannels &&
         20 * ceil_div(height, 2) * ceil_div(width, 2) <= 9 * height * width;
}

bool winograd_convolve(const Images& x, const Taps& weight, const float* bias, const Images& result) {
  const Patches patches(result);
  const int64_t ins = x.channels;
  const int64_t outs = result.channels;
  const int64_t threads = get_num_threads();
  // Many weights come from afar, and must serve more patches each time.
  const int64_t most_patches = ins * outs <= int64_t{128} * 128 ? 48 : 144;
  const int64_t least_bands = ceil_div(patches.count(), most_patches);
  const int64_t wanted_bands = least_bands == 1 && outs > kChannelStep
                                   ? 1
                                   : rounded_up(least_bands, ceil_div(threads, ceil_div(outs, kChannelStep * 2)));
  const int64_t bands = std::min(wanted_bands, ceil_div(patches.count(), 24));
  const int64_t band = ceil_div(patches.count(), bands);
  const int64_t columns =
      bands == 1 ? kChannelStep
                 : part_size(outs, bands % threads == 0 || bands > 8 * threads ? 1 : threads / std::gcd(bands, threads),
                             kChannelStep);
  const int64_t column_parts = ceil_div(outs, columns);

  // One band takes its weights as it needs them, which keeps them out of main memory.
  const Matrices all_weights(bands > 1 ? ins : 0, outs, true);
  const auto map_weight_block = [&](int64_t first_in, int64_t first_out, const Matrices& to, int64_t column) {
    map_weights(WinogradMap::FromWeight, weight, first_in, std::min(kChannelStep / 2, ins - first_in), first_out,
                std::min(kChannelStep, outs - first_out), to, first_in, column);
  };
  const int64_t in_blocks = ceil_div(ins, kChannelStep / 2);
  parallel_for(bands > 1 ? in_blocks * ceil_div(outs, kChannelStep) : 0, 8 * ins * outs,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i)
                   map_weight_block(i % in_blocks * kChannelStep / 2, i / in_blocks * kChannelStep, all_weights,
                                    i / in_blocks * kChannelStep);
               });

  std::atomic<bool> is_finite = true;
  parallel_for(bands * column_parts, kPositions * product_cycles(kFloat32, patches.count(), outs, ins),
               [&](int64_t begin, int64_t end) {
                 const int64_t width = std::min(columns, 2 * kChannelStep);
                 const Matrices inputs(band, ins, false);
                 const Matrices products(band, width, false);
                 const Matrices own_weights(bands > 1 ? 0 : ins, width, true);
                 const Matrices& weights = bands > 1 ? all_weights : own_weights;
                 for (int64_t task = begin; task < end; ++task) {
                   const int64_t first = patches.count() * (task / column_parts) / bands;
                   const int64_t count = patches.count() * (task / column_parts + 1) / bands - first;
                   if (task == begin || task % column_parts == 0)
                     patches.map(WinogradMap::FromInput, x, first, count, 0, ins, inputs);
                   const int64_t last = std::min(outs, (task % column_parts + 1) * columns);
                   for (int64_t out = task % column_parts * columns; out < last; out += width) {
                     for (int64_t in = 0; bands == 1 && in < ins; in += kChannelStep / 2)
                       map_weight_block(in, out, own_weights, 0);
                     const int64_t n = std::min(width, last - out);
                     for (int64_t position = 0; position < kPositions; ++position) {
                       of(kFloat32).multiply({.m = count,
                                              .n = n,
                                              .k = ins,
                                              .a = inputs.at(position),
                                              .b = weights.at(position, 0, bands > 1 ? out : 0),
                                              .c = products.at(position),
                                              .panel_step = weights.panel_step()});
                     }
                     if (!patches.map(WinogradMap::ToResult, result, first, count, out, n, products,
                                      bias != nullptr ? bias + out : nullptr))
                       is_finite = false;
                   }
                 }
               });
  return is_finite;
}

bool winograd_weight_gradient(const Images& x, const Images& grad, float* result) {
  constexpr int64_t kBand = 96;
  const Patches patches(grad);
  const int64_t ins = x.channels;
  const int64_t outs = grad.channels;
  const int64_t bands = ceil_div(patches.count(), kBand);
  // Few weights leave threads idle, so stretches of the batch get sums of their own. Only these decide the order of
  // additions.
  const int64_t stretches =
      std::clamp<int64_t>(std::min(32 * kChannelStep * kChannelStep / (ins * outs), bands / 4), 1, 32);
  int64_t rows = 2 * kChannelStep;
  int64_t columns = 2 * kChannelStep;
  const auto blocks = [&] { return ceil_div(ins, rows) * ceil_div(outs, columns); };
  for (int64_t* const side : {&rows, &columns, &rows}) {
    const int64_t tasks = stretches * blocks();
    if (tasks % get_num_threads() != 0 && tasks < 4 * int64_t{get_num_threads()}) *side /= 2;
  }
  const int64_t size = 9 * ins * outs;
  const Scratch partial_sums(stretches > 1 ? stretches * size * int64_t{sizeof(float)} : 0);
  float* const sums = stretches > 1 ? static_cast<float*>(partial_sums.data()) : result;

  std::atomic<bool> is_finite = true;
  parallel_for(stretches * blocks(), kPositions * product_cycles(kFloat32, ins, outs, patches.count()),
               [&](int64_t begin, int64_t end) {
                 const Matrices inputs(kBand, std::min(rows, ins), false);
                 const Matrices gradients(kBand, std::min(columns, outs), true);
                 const Matrices totals(std::min(rows, ins), std::min(columns, outs), false);
                 for (int64_t task = begin; task < end; ++task) {
                   const int64_t stretch = task / blocks();
                   const int64_t in = task % blocks() / ceil_div(outs, columns) * rows;
                   const int64_t out = task % ceil_div(outs, columns) * columns;
                   const auto [m, n] = std::pair(std::min(rows, ins - in), std::min(columns, outs - out));
                   const int64_t start = patches.count() * stretch / stretches;
                   const int64_t length = patches.count() * (stretch + 1) / stretches - start;
                   const int64_t band = ceil_div(length, ceil_div(length, kBand));
                   for (int64_t done = 0; done < length; done += band) {
                     const int64_t count = std::min(band, length - done);
                     patches.map(WinogradMap::FromInput, x, start + done, count, in, m, inputs);
                     patches.map(WinogradMap::FromGradient, grad, start + done, count, out, n, gradients);
                     for (int64_t position = 0; position < kPositions; ++position) {
                       of(kFloat32).multiply({.m = m,
                                              .n = n,
                                              .k = count,
                                              .a = inputs.at(position).transposed(),
                                              .b = gradients.at(position),
                                              .c = totals.at(position),
                                              .accumulates = done > 0,
                                              .panel_step = gradients.panel_step()});
                     }
                   }
                   if (!map_weights(WinogradMap::ToWeight, {sums + stretch * size, ins * outs, outs, 1}, in, m, out, n,
                                    totals, 0, 0))
                     is_finite = false;
                 }
               });
  if (stretches > 1)
    reduce(Reduction::Sum, kFloat32, 1, stretches, size, reinterpret_cast<std::byte*>(sums),
           reinterpret_cast<std::byte*>(result));
  return is_finite;
}

}  // namespace backtape::kernels
