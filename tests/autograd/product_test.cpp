// The product's many paths: tile sizes, packing, skipped zeros and threads.

#include <Eigen/Core>

#include "tests/support/support.h"

namespace backtape {
namespace {

Tensor product_by_eigen(const Tensor& a, const Tensor& b) {
  using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const std::vector<double> left = a.to_vector<double>();
  const std::vector<double> right = b.to_vector<double>();
  const Tensor result = zeros({a.size(0), b.size(1)}, kFloat64);
  Eigen::Map<Matrix>(result.mutable_span<double>().data(), a.size(0), b.size(1)) =
      Eigen::Map<const Matrix>(left.data(), a.size(0), a.size(1)) *
      Eigen::Map<const Matrix>(right.data(), b.size(0), b.size(1));
  return result;
}

/// Row-major, column-major, or with gaps along both axes.
Tensor random_matrix(int64_t rows, int64_t columns, DType type, double density, Generator& generator) {
  const auto draw = [&](const Shape& shape) {
    return randn(shape, type, generator) * (rand(shape, generator) < density);
  };
  const int64_t layout = generator.below(5);
  if (layout == 0) return draw({rows, columns + 3, 2})[{Slice(), Slice(3), 1}];
  return layout <= 2 ? draw({rows, columns}) : draw({columns, rows}).mT();
}

TEST(Product, MatchesEigenAndIgnoresTheThreadCount) {
  Generator generator(7);
  for (int trial = 0; trial < 240; ++trial) {
    const auto size = [&](int64_t axis) {
      return 1 + generator.below(trial % 3 == axis ? 700 : trial % 4 == 0 ? 9 : 75);
    };
    const Shape sizes = {size(0), trial % 7 == 0 ? 1 : size(1), size(2)};
    const DType type = trial % 5 == 0 ? kFloat64 : kFloat32;
    const Tensor a = random_matrix(sizes[0], sizes[2], type, trial % 2 == 0 ? 1 : 0.15, generator);
    const Tensor b = random_matrix(sizes[2], sizes[1], type, 1, generator);
    const Tensor bias = randn({sizes[1]}, type, generator);
    SCOPED_TRACE(fmt::format("{} {}, strides {} and {}", type, sizes, a.strides(), b.strides()));
    const Threads one(1);
    const Tensor alone = linear(a, b.mT(), bias);
    ASSERT_TRUE(matches(alone, product_by_eigen(a, b) + bias, type == kFloat32 ? 1e-4 : 1e-12));
    const Tensor without_bias = matmul(a, b);
    ASSERT_TRUE(matches(without_bias + bias, alone, 1e-4));
    const Threads many(2 + trial % 4);
    ASSERT_TRUE(identical(matmul(a, b), without_bias));
    ASSERT_TRUE(identical(linear(a, b.mT(), bias), alone));
  }
}

TEST(Product, ARowTimesAColumnIgnoresTheRowsAroundIt) {
  const Tensor a = randn({9, 100});
  const Tensor b = randn({100, 1});
  for (int64_t row = 0; row < 9; ++row) EXPECT_TRUE(identical(matmul(a[Slice(row, row + 1)], b)[0], matmul(a, b)[row]));
}

TEST(Product, SkippingZerosStillLetsNanAndInfinityThrough) {
  for (const double poison : {NAN, INFINITY}) {
    for (const int64_t columns : {32, 100}) {
      const Tensor b = ones({300, columns});
      b[{290, columns - 1}] = poison;
      for (const Tensor& a : {zeros({64, 300}), zeros({300, 64}).mT()}) {
        EXPECT_MATCH(sum(isnan(matmul(a, b)), 0), 64 * (arange(columns) == columns - 1));
      }
    }
  }
}

TEST(Product, AFewRowsRoundAsTheyDoAmongMany) {
  const auto [x, weight, bias] = std::tuple(randn({50, 4}), randn({3, 4}), randn({3}));
  EXPECT_TRUE(identical(linear(x[Slice(0, 3)], weight, bias), linear(x, weight, bias)[Slice(0, 3)]));
}

TEST(Product, ManySmallMatricesBroadcastAsEachDoes) {
  const auto [a, b] = std::pair(randn({700, 3, 4}), randn({700, 4, 1}));
  const auto mixed = [](const Tensor& x, const Tensor& y) { return matmul(x * y.mT(), where(x.mT() > y, y, x.mT())); };
  Tensors each;
  for (int64_t i = 0; i < 700; ++i) each.push_back(mixed(a[i], b[i]));
  EXPECT_TRUE(identical(mixed(a, b), stack(each)));
}

}  // namespace
}  // namespace backtape
