// Ranges, constants and extremes. The values follow from the mathematics.

#include "tests/support/support.h"

namespace backtape {
namespace {

double largest(const Tensor& x) { return amax(x).item(); }

TEST(Numbers, FunctionsStayInsideTheirRanges) {
  for (const DType type : {kFloat32, kFloat64}) {
    const Tensor x = cat({linspace(-20, 20, 400'001, type), arange(-3000, 3000).to(type) * M_PI_2});
    for (const Tensor& y : {erf(x), tanh(x), sin(x), cos(x), 2 * sigmoid(x) - 1}) EXPECT_LE(largest(abs(y)), 1);
    EXPECT_LE(largest(-expm1(x)), 1);
    EXPECT_LE(largest(-elu(x)), 1);
    EXPECT_LE(largest(-softplus(x)), 0);
    for (const Tensor& y : {gelu(x), gelu_tanh(x), silu(x)}) EXPECT_LE(largest(y - relu(x)), 0);
    for (const Tensor& y : {gelu(x), gelu_tanh(x), silu(x)}) EXPECT_LE(largest(-y * sign(x)), 0);
    const Tensor rows = x[Slice(0, 400'000)].reshape({100, -1}).mT() * 9;
    EXPECT_LE(largest(softmax(rows, 1)), 1);
    EXPECT_LE(largest(log_softmax(rows, 1)), 0);
  }
}

TEST(Numbers, UniformStaysInsideItsBounds) {
  manual_seed(0);
  for (const auto& [low, high] : {std::pair(-4097.0, -4096.0), {0.1, 0.1000001}, {-3e38, 3e38}}) {
    const Tensor x = uniform(low, high, {200'000});
    EXPECT_GE(amin(x).item(), low);
    EXPECT_LT(amax(x).item(), high);
    EXPECT_NEAR(mean(x.to(kFloat64)).item(), (low + high) / 2, (high - low) / 20);
  }
  EXPECT_MATCH(uniform(2, 2, {3}), full({3}, 2));
  EXPECT_ERROR(uniform(0, 1e39, {1}), "does not fit float32");
}

TEST(Numbers, LinspaceOfIntegersSkipsNone) {
  for (int64_t last = 1; last < 120; ++last) {
    EXPECT_TRUE(identical(linspace(-3 * last, 3 * last, 2 * last + 1, kInt64), arange(-last, last + 1) * 3)) << last;
  }
  EXPECT_MATCH(linspace(0, 10, 4, kInt64), tensor({0, 3, 6, 10}));
}

TEST(Numbers, ConstantsHaveNoVariance) {
  for (const DType type : {kFloat32, kFloat64}) {
    for (const double value : {0.1, -777.7, 3e12, 3e37}) {
      for (const int64_t count : {3, 1001, 70'001}) {
        SCOPED_TRACE(fmt::format("{} {} {}", type, value, count));
        const Tensor x = full({2, count}, value, type).requires_grad_();
        EXPECT_EQ(largest(var(x, 1)), 0);
        EXPECT_EQ(largest(var(x.mT().contiguous(), 0)), 0);
        EXPECT_EQ(largest(abs(grad(backtape::std(x), x))), 0);
        EXPECT_EQ(largest(abs(layer_norm(x, {count}))), 0);
        EXPECT_EQ(largest(abs(batch_norm(x.mT(), {}, {}, {}, {}, {.training = true}))), 0);
      }
    }
  }
}

TEST(Numbers, AveragesOverWideWindowsStayAccurate) {
  for (const int64_t channels : {1, 19}) {
    EXPECT_EQ(largest(abs(avg_pool2d(ones({channels, 150, 201}), {150, 201}) - 1)), 0);
    EXPECT_MATCH(avg_pool1d(full({channels, 99'999}, 7.1), 99'999), full({channels, 1}, 7.1), 1e-6);
  }
  EXPECT_MATCH(avg_pool2d(full({1, 3, 3}, 3e38), 3), full({1, 1, 1}, 3e38));
}

TEST(Numbers, WhatFitsItsTypeNeitherOverflowsNorVanishes) {
  for (const auto& [type, scale] :
       {std::pair(kFloat32, 1e30), {kFloat32, 1e-30}, {kFloat64, 1e200}, {kFloat64, 1e-200}}) {
    SCOPED_TRACE(scale);
    const Tensor unit = tensor({{5.0, -12.0, 0.0}, {1.0, 2.0, 2.0}}, type).requires_grad_();
    const Tensor x = (unit.detach() * scale).requires_grad_();
    const std::vector<TensorFunction> lengths = {
        [](const Tensor& t) { return norm(t, 2, 1); }, [](const Tensor& t) { return norm(t, 7); },
        [](const Tensor& t) { return norm(t, 0.5, 0); }, [](const Tensor& t) { return backtape::std(t, 1); }};
    for (const TensorFunction& length : lengths) {
      EXPECT_MATCH(length({x}) / scale, length({unit}));
      EXPECT_MATCH(grad(sum(length({x})), x), grad(sum(length({unit})), unit));
    }
    if (scale < 1) continue;
    EXPECT_MATCH(layer_norm(x, {3}), layer_norm(unit, {3}), 1e-4);
    for (const auto activation : {gelu, gelu_tanh, silu, softplus}) {
      EXPECT_MATCH(grad(sum(activation(x)), x)[0], tensor({1.0, 0.0, 0.5}));
    }
  }
  EXPECT_MATCH(norm(tensor({5.0, 12.0}), 200), tensor(12));
  EXPECT_MATCH(mean(full({3}, 3e38)), tensor(3e38));
  EXPECT_MATCH(mean(full({4}, int64_t{1} << 62)), tensor(0x1p62));
  EXPECT_MATCH(var(tensor({1e19, -1e19}).expand({500, 2}).contiguous(), {}, {.correction = 0}), tensor(1e38));
  EXPECT_MATCH(batch_norm(tensor({{1e25}, {-1e25}}), {}, {}, {}, {}, {.training = true}), tensor({{1}, {-1}}));
}

TEST(Numbers, EveryNormHasRightDerivatives) {
  for (const double p : {0.5, 1.0, 2.0, 3.0, HUGE_VAL}) {
    const auto length = [p](const Tensor& x) { return norm(x, p, 1); };
    for (const auto& check : {gradcheck, gradgradcheck}) {
      EXPECT_TRUE(check(length, {leaf({{0.3, -0.8, 0.5}, {2.0, 1.0, -3.0}})}, {})) << p;
    }
    EXPECT_MATCH(value_and_grad(length, zeros({1, 2})).derivative, zeros({1, 2})) << p;
  }
}

TEST(Numbers, OneExampleNeverSpoilsAnother) {
  manual_seed(0);
  const Tensor weight = randn({5, 5});
  const Tensor kernel = randn({3, 3, 2});
  const std::vector<TensorFunction> ops = {
      [](const Tensor& x) { return batch_norm(x, zeros({3}), ones({3})); },
      [](const Tensor& x) { return layer_norm(x, {3, 5}); },
      [](const Tensor& x) { return softmax(x, 1) + log_softmax(x, 2); },
      [](const Tensor& x) { return norm(x, 2, 2) + norm(x, 3, 2) + logsumexp(x, 2) + amax(x, 2); },
      [](const Tensor& x) { return mean(x, 1) + var(x, 1) + backtape::std(x, 1); },
      [](const Tensor& x) { return avg_pool1d(x, 3) + max_pool1d(x, 3); },
      [&](const Tensor& x) { return conv1d(linear(x, weight), kernel); },
      [](const Tensor& x) { return scaled_dot_product_attention(x, x, x, {.is_causal = true}); },
      [](const Tensor& x) {
        return nn::cross_entropy(x, zeros({x.size(0), 5}, kInt64),
                                 {.reduction = nn::Reduction::None, .label_smoothing = 0.1});
      }};
  const Tensor clean = randn({4, 3, 5});
  const auto others = [](const TensorFunction& op, const Tensor& values) {
    const Tensor x = values.detach().requires_grad_();
    const Tensor y = op({x});
    return cat({y[Slice(1)].flatten(), grad(sum(square(y)), x)[Slice(1)].flatten()});
  };
  for (const double fault : {HUGE_VAL, -HUGE_VAL, 1e30, std::nan("")}) {
    const Tensor spoilt = clean.clone();
    spoilt[{0, 1, 2}] = fault;
    for (size_t i = 0; i < ops.size(); ++i)
      EXPECT_MATCH(others(ops[i], spoilt), others(ops[i], clean)) << i << " " << fault;
  }
}

TEST(Numbers, ReductionsInPiecesAgreeWithSmallOnes) {
  manual_seed(0);
  const Tensor wide = randint(0, 200, {3, 301, 1000}).to(kUInt8);
  for (const Tensor& bytes : {wide, wide.permute({2, 0, 1}), wide[{Ellipsis, Slice(None, None, 2)}]}) {
    const Tensor x = bytes.to(kFloat64);
    for (const Axes& axes : {Axes(), Axes(0), Axes(1), Axes(2), Axes(0, 2)}) {
      EXPECT_MATCH(sum(bytes, axes), sum(x, axes), 0);
      EXPECT_MATCH(amin(bytes, axes), amin(x, axes), 0);
      EXPECT_MATCH(mean(bytes, axes), mean(x, axes));
      EXPECT_MATCH(all(x, axes), amin(x, axes) > 0);
      EXPECT_MATCH(var(x, axes, {.correction = 0}), mean(square(x - mean(x, axes, true)), axes), 1e-10);
      EXPECT_MATCH(logsumexp(x, axes), log(sum(exp(x), axes)), 1e-10);
    }
  }
  const Tensor changed = wide.clone();
  changed[{2, 300, 999}] = 255;
  EXPECT_TRUE(equal(wide, wide.clone()) && allclose(wide, wide.clone()));
  EXPECT_FALSE(equal(wide, changed) || allclose(wide, changed));
}

}  // namespace
}  // namespace backtape
