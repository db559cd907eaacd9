// The kernels' paths that only certain sizes and values reach.

#include <cmath>
#include <numbers>

#include "tests/support/support.h"

namespace backtape {
namespace {

TEST(Kernels, TransposeEveryTypeAtEverySize) {
  Generator generator(1);
  for (int trial = 0; trial < 200; ++trial) {
    const auto type = static_cast<DType>(trial % kDTypeCount);
    const int64_t rows = 1 + generator.below(trial % 3 == 0 ? 140 : 36);
    const int64_t columns = 1 + generator.below(trial % 4 == 0 ? 140 : 36);
    const Tensor x = randint(0, type == kBool ? 2 : 256, {rows, columns}, generator).to(type);
    const std::vector<double> before = x.to_vector<double>();
    std::vector<double> expected;
    for (int64_t i = 0; i < x.numel(); ++i) expected.push_back(before[i % rows * columns + i / rows]);
    ASSERT_EQ(x.mT().contiguous().to_vector<double>(), expected) << fmt::format("{} {}", type, x.shape());
  }
}

TEST(Kernels, ReductionsSeeEveryPlace) {
  for (const Shape& shape : {Shape(77, 1), Shape(1, 77), Shape(77, 3), Shape(43, 32)}) {
    const int64_t axis = shape[0] == 1 ? 1 : 0;
    for (int64_t place = 0; place < shape.numel(); ++place) {
      const Tensor x = full(shape, -2.0);
      const Tensor element = x.flatten()[place];
      const int64_t result = axis == 0 ? place % shape[1] : 0;
      element.fill_(-1);
      ASSERT_EQ(amax(x, axis)[result].item(), -1);
      ASSERT_EQ(amin(-x, axis)[result].item(), 1);
      ASSERT_NEAR(norm(x, 2, axis)[result].item(), std::sqrt(4 * shape[axis] - 3), 1e-5);
      element.fill_(NAN);
      ASSERT_EQ(sum(isnan(amax(x, axis)) && isnan(amin(x, axis))).item(), 1);
    }
  }
}

TEST(Kernels, AllFiniteIsNotFooledByASumThatOverflows) {
  EXPECT_TRUE(all_finite(full({20}, 3e38)));
  EXPECT_FALSE(all_finite(tensor({1.0, INFINITY})));
  EXPECT_FALSE(all_finite(tensor({NAN, 1.0})));
}

TEST(Kernels, PowersFollowTheCLibrary) {
  const Tensor sizes =
      cat({tensor({0.0, 1e-42, 0.5, 1.0, 1.0001, 2.0, 3.0, 127.5, 1e5, 3e38, INFINITY, NAN}).to(kFloat32),
           linspace(0.1, 40, 51)});
  const Tensor values = cat({sizes, -sizes});
  std::vector<double> exact;
  for (const double base : values.to_vector<double>()) {
    for (const double exponent : values.to_vector<double>()) exact.push_back(std::pow(base, exponent));
  }
  const Tensor expected = tensor(exact).to(kFloat32);
  const Tensor scale = where(isfinite(expected) && expected != 0, abs(expected), 1);
  EXPECT_MATCH(pow(values.unsqueeze(1), values).flatten() / scale, expected / scale, 2e-7);
}

TEST(Kernels, SineAndCosineStayAccurateNearTheirZeros) {
  const Tensor x = (arange(1, 7000).to(kFloat64) * (std::numbers::pi / 2)).to(kFloat32);
  for (const auto function :
       {static_cast<Tensor (*)(const DonatableInput&)>(sin), static_cast<Tensor (*)(const DonatableInput&)>(cos)}) {
    EXPECT_LT(amax(abs(function(x) / function(x.to(kFloat64)) - 1)).item(), 1e-6);
  }
}

TEST(Kernels, AttentionHasOneGradientWithKeptOrRecomputedWeights) {
  for (const int64_t length : {31, 32, 33, 70}) {  // they are kept up to 32
    const Tensor x = randn({2, length, 4}, kFloat64).requires_grad_();
    const auto loss = [&] { return sum(square(scaled_dot_product_attention(x, 2 * x, x + 1, {.is_causal = true}))); };
    EXPECT_MATCH(grad(loss(), x), grad(loss(), x, {.create_graph = true}));
  }
}

TEST(Kernels, APointwiseConvolutionReadsAnyLayout) {
  const Tensor weight = randn({6, 2, 1, 1}).requires_grad_();
  const Tensor whole = randn({2, 9, 4, 11});
  for (const Tensor& x :
       {whole.permute({0, 2, 1, 3}), whole[{Slice(), Slice(1, 9, 2)}].mT(), whole[0][0][0].expand({2, 4, 5, 11})}) {
    const auto run = [&](const Tensor& images) { return conv2d(images, weight, {}, {.stride = 2, .groups = 2}); };
    const Tensor channels_last = x.permute({0, 2, 3, 1}).contiguous().permute({0, 3, 1, 2});
    EXPECT_MATCH(run(x), run(channels_last));
    EXPECT_MATCH(grad(sum(square(run(x))), weight), grad(sum(square(run(channels_last))), weight));
  }
}

}  // namespace
}  // namespace backtape
