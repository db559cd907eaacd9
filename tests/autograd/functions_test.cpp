// The pitfalls of special functions, indices, windows and spellings, each with its right value.

#include <sstream>

#include "tests/support/support.h"

namespace backtape {
namespace {

Tensor slope_of(const TensorFunction& function, const Tensor& x) {
  return value_and_grad([&](const Tensor& at) { return function(at).sum(); }, x).derivative;
}

/// One channel of one example.
Tensor signal(const Literal& values) { return tensor(values, kFloat32).reshape(1, 1, -1); }

TEST(Products, HaveGradientsThatDoNotDivide) {
  const auto product = [](const Tensor& x) { return x.prod(); };
  EXPECT_MATCH(slope_of(product, tensor({2.0, 0.0, 3.0})), tensor({0, 6, 0}));
  EXPECT_MATCH(hessian(product, tensor({0.0, 0.0, 3.0})), tensor({{0, 3, 0}, {3, 0, 0}, {0, 0, 0}}));
  EXPECT_MATCH(slope_of([](const Tensor& x) { return x.cumprod(0); }, tensor({2.0, 0.0, 3.0})), tensor({1, 8, 0}));
  EXPECT_MATCH(slope_of(product, tensor({1e-30, 1e-30})) * 1e30, ones({2}));
  EXPECT_TRUE(identical(arange(1, 21).reshape(4, 5).prod(), tensor(2432902008176640000)));
  EXPECT_MATCH(full({2, 5000}, 1.001).prod(1) / 147.99, ones({2}), 1e-3);
}

TEST(Functions, LogaddexpTakesEqualAndInfiniteValues) {
  const auto of_pair = [](const Tensor& x) { return logaddexp(x[0], x[1]); };
  EXPECT_MATCH(slope_of(of_pair, tensor({1e8, 1e8})), tensor({0.5, 0.5}));
  EXPECT_MATCH(slope_of(of_pair, tensor({0.0, -INFINITY})), tensor({1, 0}));
  EXPECT_EQ(of_pair(full({2}, -INFINITY)).item(), -INFINITY);
  EXPECT_MATCH(hessian(of_pair, zeros({2}))[0][0], tensor(0.25));
  EXPECT_MATCH(hessian(of_pair, tensor({-200.0, 0.0})), zeros({2, 2}));
  const Tensor x = tensor({-INFINITY, 1000.0, 1000.0});
  EXPECT_MATCH(x.logcumsumexp(0), tensor({-INFINITY, 1000.0, 1000.6931}));
  EXPECT_MATCH(slope_of([](const Tensor& at) { return at.logcumsumexp(0)[2]; }, x), tensor({0.0, 0.5, 0.5}), 1e-4);
}

TEST(Functions, KeepTheirTails) {
  for (const DType type : {kFloat32, kFloat64}) {
    const auto expect_near = [&](const Tensor& found, const Literal& values) {
      const Tensor expected = tensor(values, type);
      EXPECT_MATCH(found / expected, ones_like(expected), 2e-4) << found;
    };
    expect_near(logsigmoid(tensor({-200, 30}, type)), {-200.0, -9.358e-14});
    expect_near(erfc(tensor(9, type)), 4.137e-37);
    expect_near(erfinv(tensor({1 - 0x1p-24, 1e-20, -0.3, 2e-4}, type)), {3.83251, 8.862e-21, -0.272463, 1.77245e-4});
    EXPECT_MATCH(erfinv(tensor({-1.0, 1.5}, type)), tensor({-INFINITY, NAN}));
    EXPECT_MATCH(mish(tensor({-200, 200}, type)), tensor({0, 200}));
    EXPECT_TRUE(equal(log2(tensor({8, 1024}, type)), tensor({3, 10})) &&
                equal(exp2(tensor({-1, 10}, type)), tensor({0.5, 1024.0})));
    EXPECT_TRUE(equal(log10(tensor({1, 10, 100, 1000, 100000}, type)), tensor({0, 1, 2, 3, 5})));
    expect_near(slope_of(asinh, tensor(1e30, type)), 1e-30);
  }
}

TEST(Functions, HavePolesNegativeArgumentsAndHigherOrders) {
  EXPECT_MATCH(lgamma(tensor({-0.5, 0.0})), tensor({1.26551, INFINITY}));
  EXPECT_MATCH(digamma(tensor({-0.5, -1.0, 0.0})), tensor({0.03649, NAN, -INFINITY}));
  EXPECT_MATCH(polygamma(1, tensor(-0.5)), tensor(8.93480));
  const auto second = [](const Tensor& x) { return hessian(lgamma, x); };
  EXPECT_MATCH(second(tensor(1.0)), tensor(1.64493));
  EXPECT_MATCH(slope_of(second, tensor(1.0)), tensor(-2.40411));
  const auto angle = [](const Tensor& x) { return atan2(x[0], x[1]); };
  EXPECT_MATCH(slope_of(angle, zeros({2})), zeros({2}));
  EXPECT_MATCH(slope_of(angle, tensor({1e-30, 0.0})) * 1e-30, tensor({0, -1}));
  EXPECT_MATCH(xlogy(tensor({0.0, 0.0, 1.0}), tensor({0.0, NAN, 0.0})), tensor({0.0, NAN, -INFINITY}));
  EXPECT_MATCH(tensor({NAN, INFINITY, -INFINITY, 2.0}).nan_to_num(1, 5, -5), tensor({1, 5, -5, 2}));
}

TEST(Functions, RoundAndDivideAsPythonDoes) {
  EXPECT_TRUE(equal(round(tensor({0.5, 2.5, 0.49999997, 8388609.0})), tensor({0, 2, 0, 8388609})));
  EXPECT_TRUE(equal(tensor({-1.0, 1.0, 1e10}) % tensor({3.0, -3.0, 3.0}), tensor({2, -2, 1})));
  EXPECT_MATCH(fmod(tensor({-1.0, 1.0, 1.0, 1.0}), tensor({3.0, 0.1, 0.0, INFINITY})),
               tensor({-1.0, 0.09999999, NAN, 1.0}));
  EXPECT_TRUE(identical(tensor({INT64_MIN, int64_t{-1}}) % tensor({-1, 3}), tensor({0, 2})));
  EXPECT_ERROR(tensor(1) % 0, "divided by 0");
  const auto compiled = compile([](const Tensor& a, const Tensor& b) { return a % b; });
  compiled(tensor(1), tensor(2));
  EXPECT_ERROR(compiled(tensor(1), tensor(0)), "divided by 0");
}

TEST(Order, MediansSearchesAndCounts) {
  EXPECT_EQ(tensor({4, 1, 3, 2}).median().item(), 2);
  EXPECT_MATCH(tensor({1.0, NAN, 3.0}).median(), tensor(NAN));
  const Tensor sorted = tensor({{1, 3, 3}, {0, 5, 9}});
  EXPECT_MATCH(searchsorted(sorted, tensor({{3}, {10}})), tensor({{1}, {3}}));
  EXPECT_MATCH(searchsorted(sorted[0], 3, {.right = true}), tensor(3));
  EXPECT_TRUE(identical(bincount(tensor({2, 0, 2})), tensor({1, 0, 2})));
  EXPECT_ERROR(bincount(tensor({-1, 2})), "out of range");
  EXPECT_MATCH(tensor({7, 8, 9}).repeat_interleave(tensor({2, 0, 1})), tensor({7, 7, 9}));
}

TEST(Assignment, ByIndicesChangesTheTensor) {
  Tensor x = arange(6.0).reshape(2, 3);
  x[x < 2] = 9;
  x[tensor({-1})] += tensor({10, 20, 30});
  x[{Slice(), tensor({0, 2})}] *= 2;
  EXPECT_MATCH(x, tensor({{18, 9, 4}, {26, 24, 70}}));
  x.mT()[{tensor({0, 1}), tensor({1, 0})}] = tensor({-1, -2});
  x[0][tensor({2})] = x[tensor({1})][0][0];
  EXPECT_MATCH(x, tensor({{18, -2, -1}, {-1, 24, 70}}));
  x[tensor({1, 0})] = x;
  EXPECT_MATCH(x[0], tensor({-1, 24, 70}));
  auto named = x[tensor({0})];
  named += 1, named = zeros({1, 3});
  EXPECT_EQ(x[0][0].item(), -1);
  EXPECT_ERROR(x[tensor({0})][tensor({0})] = 1, "would be lost");
  EXPECT_ERROR(x[tensor({0})] = ones({2}), "functions_test.cpp");
  const Tensor whole = arange(3);
  EXPECT_ERROR(whole[whole > 0] /= 2, "cannot hold");
}

TEST(Assignment, GivesNoGradientToWhatItOverwrites) {
  const auto [x, v] = std::pair(leaf({1.0, 2.0}), leaf({5.0, 7.0}));
  const Tensor twice = tensor({0, 0});
  const Tensor y = x.clone();
  y[twice] = v;
  EXPECT_MATCH(y, tensor({7, 2}));
  EXPECT_MATCH(stack(grad(y.sum(), {x, v})), tensor({{0, 1}, {0, 1}}));
  EXPECT_MATCH(grad(scatter(x, 0, twice, v).sum(), v), tensor({0, 1}));
  const Tensor counts = zeros({2});
  counts[twice] += 1;
  EXPECT_MATCH(counts, tensor({1, 0}));
}

TEST(Scattering, CountsOnlyWhatItTakes) {
  using enum ScatterReduction;
  const auto into = [](const Literal& x, ScatterReduction reduction, bool with_self) {
    return [=](const Tensor& source) {
      return scatter_reduce(tensor(x, kFloat32), 0, tensor({0, 0}), source, reduction, {with_self});
    };
  };
  EXPECT_MATCH(slope_of(into({5, 9}, Amax, false), tensor({5.0, 5.0})), tensor({0.5, 0.5}));
  EXPECT_MATCH(into({1, 9}, Amin, false)(tensor({4.0, 3.0})), tensor({3, 9}));
  EXPECT_MATCH(into({6, 9}, Mean, false)(tensor({1.0, 2.0})), tensor({1.5, 9.0}));
  EXPECT_MATCH(slope_of(into({2, 9}, Prod, true), tensor({0.0, 3.0})), tensor({6, 0}));
}

TEST(Windows, ATransposedConvolutionFillsItsExtraEdge) {
  EXPECT_MATCH(
      conv_transpose1d(signal({1, 2}), signal({1, 10, 100}), {}, {.stride = 2, .padding = 1, .output_padding = 1}),
      signal({10, 102, 20, 200}));
  EXPECT_MATCH(conv_transpose1d(zeros({2, 1}), ones({2, 1, 1}), tensor({1.0, 2.0}), {.groups = 2}).flatten(),
               tensor({1, 2}));
  EXPECT_ERROR(conv_transpose1d(signal({1}), signal({1}), {}, {.output_padding = 1}), "output padding");
}

TEST(Windows, PaddingMayBeUnevenOrReflected) {
  const Tensor x = signal({1, 2, 3});
  EXPECT_MATCH(conv1d(x, signal({1, 10}), {}, {.padding = "same"}), signal({21, 32, 3}));
  EXPECT_MATCH(conv1d(x, signal({1, 10}), {}, {.padding = 1, .padding_mode = PadMode::Circular}),
               signal({13, 21, 32, 13}));
  EXPECT_ERROR(conv1d(x, signal({1, 10}), {}, {.stride = 2, .padding = "same"}), "stride of 1");
  EXPECT_ERROR(conv1d(x, signal({1, 10}), {}, {.padding = "full"}), "not \"full\"");
  EXPECT_ERROR(conv1d(x, signal({1, 10}), {}, {.stride = {1, 2}}), "2 sizes");
  EXPECT_MATCH(slope_of([](const Tensor& at) { return at.pad({2, 2}, PadMode::Reflect); }, x), signal({2, 3, 2}));
  EXPECT_ERROR(x.pad({3, 3}, PadMode::Reflect), "too short");
}

TEST(Windows, TheLastOneOfCeilMode) {
  EXPECT_MATCH(max_pool1d(signal({1, 2, 3}), 2, {.padding = 1, .ceil_mode = true}), signal({1, 3}));
  EXPECT_MATCH(avg_pool1d(signal({2, 4, 6}), 2, {.ceil_mode = true}), signal({3, 6}));
  EXPECT_MATCH(avg_pool1d(signal({3, 3, 3, 3}), 3, {.stride = 2, .padding = 1, .ceil_mode = true}),
               signal({2.0, 3.0, 1.5}));
  EXPECT_TRUE(identical(max_pool1d(tensor({{INT64_MAX - 1, INT64_MAX, int64_t{-5}}}), 2, {.ceil_mode = true}),
                        tensor({{INT64_MAX, int64_t{-5}}})));
}

TEST(Windows, AdaptiveOnesOverlap) {
  const auto to_three = [](const Tensor& x) { return adaptive_avg_pool1d(x, 3); };
  EXPECT_MATCH(to_three(signal({0, 1, 2, 3, 4})), signal({0.5, 2.0, 3.5}));
  EXPECT_MATCH(6 * slope_of(to_three, signal({0, 1, 2, 3, 4})), signal({3, 5, 2, 5, 3}));
  EXPECT_MATCH(to_three(signal({0, 1})), signal({0.0, 0.5, 1.0}));
}

TEST(Windows, InterpolationHasPyTorchsCoordinates) {
  const Tensor x = signal({0, 1, 2, 3, 4});
  constexpr auto kLinear = Interpolation::Linear;
  EXPECT_MATCH(interpolate(x, {.size = 3}), signal({0, 1, 3}));
  EXPECT_TRUE(identical(interpolate(x.to(kUInt8), {.size = 3}), signal({0, 1, 3}).to(kUInt8)));
  EXPECT_MATCH(interpolate(x, {.scale_factor = 0.5, .mode = kLinear}), signal({0.5, 2.5}));
  EXPECT_MATCH(interpolate(x, {.size = 2, .mode = kLinear}), signal({0.75, 3.25}));
  EXPECT_MATCH(interpolate(x, {.size = 1, .mode = kLinear, .align_corners = true}), signal({0}));
  EXPECT_ERROR(interpolate(x, {}), "either a size or a scale factor");
}

TEST(Norms, OfGroupsNeitherCancelNorOverflow) {
  const Tensor expected = tensor({-1.3416, -0.4472, 0.4472, 1.3416}).reshape(1, 2, 1, 2);
  const Tensor x = arange(40000.0, 40004.0).reshape(1, 2, 1, 2);
  EXPECT_MATCH(group_norm(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2), 1), expected, 1e-4);
  EXPECT_MATCH(group_norm(x, 1), expected, 1e-4);
  EXPECT_MATCH(group_norm((x - 40000) * 1e30, 1), expected, 1e-4);
  EXPECT_MATCH(rms_norm(tensor({1e-4, 1e-4}), 2), full({2}, 0.2782), 1e-4);
  EXPECT_MATCH(rms_norm(tensor({1e30, -1e30}), 2), tensor({1, -1}));
}

TEST(Spellings, OpsAreMethodsThatNameTheirCaller) {
  const Tensor x = arange(6.0);
  EXPECT_MATCH(x.reshape(2, -1).exp().sum(1), sum(exp(reshape(x, {2, -1})), 1));
  EXPECT_MATCH(x.view(3, 2).t().permute(1, 0).var({0, 1}, {.correction = 0}), var(x, {}, {.correction = 0}));
  EXPECT_MATCH(x.where(x > 2, -1), where(x > 2, x, -1));
  EXPECT_EQ(x.split({2, 4})[1].max(0).indices.item(), 3);
  const auto here = [](Location where = Location::current()) { return to_string(where); };
  EXPECT_ERROR(x.reshape(4, -1), here());
  EXPECT_ERROR(x.sum(3), here());
  EXPECT_ERROR(x.conv2d(x, {}, {.stride = 2}), here());
  std::ostringstream text;
  text << x.shape() << ' ' << x.dtype() << ' ' << fmt::format("{}", x[x > 4]);
  EXPECT_EQ(text.str(), "[6] float32 tensor([5.])");
}

TEST(Spellings, IndexingByATensorMayEndATransformedFunction) {
  const auto pick = [](const Tensor& x, const Tensor& rows) { return x[rows]; };
  EXPECT_MATCH(vmap(pick)(arange(4).reshape(2, 2), tensor({1, 0})), tensor({1, 2}));
  EXPECT_MATCH(compile(pick)(arange(4), tensor({3})), tensor({3}));
}

}  // namespace
}  // namespace backtape
