#include <backtape/autograd/ops.h>
#include <backtape/autograd/parallel.h>
#include <backtape/data/augmentation.h>

#include <algorithm>
#include <cstring>

namespace backtape::data {
namespace {

/// `planes` is [count, channels, height, width]. Each picture is moved by up to `padding`, or by as much more as a
/// smaller result leaves room for.
Tensor crop_at_random(const Tensor& planes, int64_t height, int64_t width, int64_t padding, Generator& generator) {
  const int64_t channels = planes.size(1);
  const int64_t from_height = planes.size(2);
  const int64_t from_width = planes.size(3);
  Tensor result = empty({planes.size(0), channels, height, width}, planes.dtype());
  const Generator draws = generator.take(2 * planes.size(0));
  const int64_t size = element_size(planes.dtype());
  std::byte* const out = result.mutable_data_ptr();
  parallel_for(planes.size(0) * channels, result.numel() / 2, [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      const auto shift = [&](int64_t axis, int64_t room) {
        return Generator::scaled(draws.peek(plane / channels * 2 + axis), 2 * padding + room + 1) - padding - room;
      };
      const int64_t down = shift(0, from_height - height);
      const int64_t right = shift(1, from_width - width);
      std::byte* const to = out + plane * height * width * size;
      const std::byte* const from = planes.data_ptr() + plane * from_height * from_width * size;
      std::memset(to, 0, height * width * size);
      const int64_t left = std::max<int64_t>(right, 0);
      const int64_t count = std::min(width, from_width + right) - left;
      for (int64_t y = std::max<int64_t>(down, 0); y < std::min(height, from_height + down) && count > 0; ++y)
        std::memcpy(to + (y * width + left) * size, from + ((y - down) * from_width + left - right) * size,
                    count * size);
    }
  });
  return result;
}

}  // namespace

Augmentation random_shift(int64_t most, const Shape& picture) {
  require(most >= 0 && (picture.empty() || picture.size() >= 2), "random_shift: cannot shift {} by {}", picture, most);
  return [=](const Tensor& x, Generator& generator) {
    require(x.dim() >= (picture.empty() ? 3 : 2),
            "random_shift: a batch of shape {} needs the pictures' height and width", x.shape());
    const Shape& shape = picture.empty() ? x.shape() : picture;
    const Tensor planes = x.detach().contiguous().reshape({x.size(0), -1, shape[-2], shape[-1]});
    return crop_at_random(planes, shape[-2], shape[-1], most, generator).reshape(x.shape());
  };
}

Augmentation random_crop(int64_t height, int64_t width, int64_t padding) {
  require(height > 0 && width > 0 && padding >= 0, "random_crop: cannot cut {} × {} with a padding of {}", height,
          width, padding);
  return [=](const Tensor& x, Generator& generator) {
    require(x.dim() >= 3 && height <= x.size(-2) + 2 * padding && width <= x.size(-1) + 2 * padding,
            "random_crop: a batch of shape {} does not hold pictures of {} × {} or more once padded", x.shape(), height,
            width);
    const Tensor planes = x.detach().contiguous().reshape({x.size(0), -1, x.size(-2), x.size(-1)});
    return crop_at_random(planes, height, width, padding, generator)
        .reshape(x.shape().with(x.dim() - 2, height).with(x.dim() - 1, width));
  };
}

Augmentation compose(std::vector<Augmentation> steps) {
  return [steps = std::move(steps)](const Tensor& x, Generator& generator) {
    Tensor result = x;
    for (const Augmentation& step : steps) result = step(result, generator);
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
