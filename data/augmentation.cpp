#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/data/augmentation.h>

#include <algorithm>
#include <cstring>

namespace backtape::data {

Augmentation random_shift(int64_t most, const Shape& picture) {
  require(most >= 0 && (picture.empty() || picture.size() == 2), "random_shift: cannot shift {} by {}", picture, most);
  return [=](const Tensor& x, Generator& generator) {
    require(x.dim() >= (picture.empty() ? 3 : 2),
            "random_shift: a batch of shape {} needs the pictures' height and width", x.shape());
    const int64_t height = picture.empty() ? x.size(-2) : picture[0];
    const int64_t width = picture.empty() ? x.size(-1) : picture[1];
    const Tensor source = detail::row_major(x.detach()).reshape({x.size(0), -1, height, width});
    Tensor result = detail::allocate(x.shape(), x.dtype());
    const Generator draws = generator.take(2 * x.size(0));
    const int64_t size = element_size(x.dtype());
    const int64_t planes = source.size(1);
    kernels::parallel_for(x.size(0) * planes, x.numel() / 2, [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane) {
        const auto shift = [&](int64_t axis) {
          return Generator::scaled(draws.peek(plane / planes * 2 + axis), 2 * most + 1) - most;
        };
        const auto [down, right] = std::pair(shift(0), shift(1));
        std::byte* const to = detail::data(result) + plane * height * width * size;
        const std::byte* const from = detail::data(source) + plane * height * width * size;
        std::memset(to, 0, height * width * size);
        for (int64_t y = std::max<int64_t>(down, 0); y < std::min(height, height + down) && std::abs(right) < width;
             ++y) {
          std::memcpy(to + (y * width + std::max<int64_t>(right, 0)) * size,
                      from + ((y - down) * width + std::max<int64_t>(-right, 0)) * size,
                      (width - std::abs(right)) * size);
        }
      }
    });
    return result;
  };
}

Augmentation random_flip() {
  return [](const Tensor& x, Generator& generator) {
    require(x.dim() >= 3, "random_flip: a batch of shape {} does not hold pictures", x.shape());
    return where(rand(Shape::filled(x.dim(), 1).with(0, x.size(0)), generator) < 0.5, flip(x, {-1}), x);
  };
}

}  // namespace backtape::data
