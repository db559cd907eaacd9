#pragma once

// A U-Net for pictures of any size. The denoising example trains it, and the benchmarks time it.

#include <backtape/backtape.h>

namespace bt = backtape;

inline bt::nn::Sequential two_convolutions(int64_t in, int64_t out) {
  namespace nn = bt::nn;
  return nn::Sequential{nn::Conv2d(in, out, 3, {.padding = "same"}),  nn::GroupNorm(4, out), nn::SiLU(),
                        nn::Conv2d(out, out, 3, {.padding = "same"}), nn::GroupNorm(4, out), nn::SiLU()};
}

struct UNet : bt::nn::Layer<UNet> {
  UNet(int64_t channels, int64_t width, int64_t depth)
      : Layer(channels, width, depth), head(add("head", bt::nn::Conv2d(width, channels, 1))) {
    for (int64_t level = 0; level <= depth; ++level) {
      const int64_t wide = width << level;
      down.append(two_convolutions(level == 0 ? channels : wide / 2, wide));
      if (level == depth) break;
      grow.append(bt::nn::ConvTranspose2d(2 * wide, wide, 2, {.stride = 2}));
      up.append(two_convolutions(2 * wide, wide));
    }
  }

  bt::Tensor forward(const bt::Tensor& x) { return head(from_level(0, x)); }
  bt::Tensor from_level(int64_t level, const bt::Tensor& x) {
    bt::Tensor fine = down[level](x);
    if (level == up.size()) return fine;
    const bt::Tensor coarse = grow[level](from_level(level + 1, fine.max_pool2d(2, {.ceil_mode = true})));
    return up[level](bt::cat({fine, coarse.narrow(2, 0, x.size(2)).narrow(3, 0, x.size(3))}, 1));
  }

  bt::nn::ModuleList<bt::nn::Sequential>& down = add("down", bt::nn::ModuleList<bt::nn::Sequential>());
  bt::nn::ModuleList<bt::nn::ConvTranspose2d>& grow = add("grow", bt::nn::ModuleList<bt::nn::ConvTranspose2d>());
  bt::nn::ModuleList<bt::nn::Sequential>& up = add("up", bt::nn::ModuleList<bt::nn::Sequential>());
  bt::nn::Conv2d& head;
};
