#include <backtape/autograd/ops.h>
#include <backtape/data/spiral.h>

#include <numbers>

namespace backtape::data {

Batch spiral(SpiralOptions options, Generator& generator) {
  const auto [arms, classes, points] = options;
  require(classes >= 1 && arms >= classes && points >= 2, "spiral: {} arms of {} points cannot hold {} classes", arms,
          points, classes);
  const Tensor i = arange(arms, kFloat64).unsqueeze(1);
  const Tensor j = arange(points, kFloat64);
  const Tensor radius = (j + 1) / points;
  const Tensor angle =
      2 * std::numbers::pi * (i + 4 * j / (points - 1)) / arms + 0.1 * rand({arms, points}, kFloat64, generator);
  return {stack({radius * sin(angle), radius * cos(angle)}, 2).reshape({-1, 2}).to(kFloat32),
          (i - classes * floor(i / classes)).to(kInt64).expand({arms, points}).flatten().contiguous()};
}

}  // namespace backtape::data
