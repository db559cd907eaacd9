#include <thread>

#include "tests/support/support.h"

namespace backtape {
namespace {

Tensor at(double x) { return tensor(x, kFloat64); }
Tensor slope(const TensorFunction& function, const Tensor& x) { return jvp(function, x, ones_like(x)).derivative; }

TEST(ForwardMode, CallsTheFunctionOnceAndMayBranchOnValues) {
  int calls = 0;
  const auto kinked = [&](const Tensor& x) { return ++calls, x.item() > 0 ? x * x : -x; };
  EXPECT_EQ(slope(kinked, at(3)).item(), 6);
  EXPECT_EQ(slope(kinked, at(-3)).item(), -1);
  EXPECT_EQ(calls, 2);
}

TEST(ForwardMode, NestedTangentsStayApart) {
  const auto outer = [](const Tensor& x) { return x * slope([&](const Tensor& y) { return x + y; }, at(1)); };
  EXPECT_EQ(slope(outer, at(3)).item(), 1);
  const auto ignoring = [](const Tensor& x) { return slope([&](const Tensor& /*y*/) { return x; }, x); };
  EXPECT_EQ(slope(ignoring, at(3)).item(), 0);
  const auto second = [](const Tensor& x) { return slope([](const Tensor& y) { return pow(y, 4); }, x); };
  EXPECT_EQ(slope([&](const Tensor& x) { return slope(second, x); }, at(2)).item(), 48);
}

TEST(ForwardMode, NoTangentIsInventedKeptOrLost) {
  EXPECT_EQ(slope([](const Tensor& x) { return x + sqrt(at(0)); }, at(3)).item(), 1);
  EXPECT_EQ(slope([](const Tensor& x) { return x * x.detach(); }, at(3)).item(), 3);
  EXPECT_MATCH(slope([](const Tensor& x) { return pad(x, {1, 0}, 7); }, ones({1})), tensor({0, 1}));
  const auto into_a_constant = [](const Tensor& x) {
    Tensor y = zeros({2}, kFloat64);
    y[0] = x;
    return square(y);
  };
  EXPECT_MATCH(slope(into_a_constant, at(3)), tensor({6, 0}));
  const Tensor infinite = full({1, 1}, INFINITY);
  EXPECT_EQ(slope([&](const Tensor& bias) { return linear(infinite, ones({1, 1}), bias); }, ones({1})).item(), 1);
}

TEST(ForwardMode, AWriteReachesNoOtherTangentAndNoArgument) {
  const Tensor x = tensor({1.0, 2.0});
  const Tensor v = tensor({3.0, 4.0});
  const auto writing = [](Tensor given) {
    const Tensor shifted = given + 1;
    const Tensor copy = zeros({2}).copy_(shifted);
    const Tensor first = given[0] + 0;
    given[0] = 0;
    copy[1] *= 2;
    return stack({given, shifted, copy, first.expand({2})});
  };
  EXPECT_MATCH(jvp(writing, x, v).derivative, tensor({{0, 4}, {3, 4}, {3, 8}, {3, 3}}));
  EXPECT_MATCH(stack({x, v}), tensor({{1, 2}, {3, 4}}));
  jvp([](const Tensor& same) { return same; }, x, v).derivative.zero_();
  EXPECT_MATCH(v, tensor({3, 4}));
}

TEST(ForwardMode, AWriteThatItCannotFollowIsRefused) {
  const auto through_an_old_view = [](const Tensor& x) {
    Tensor y = zeros({2});
    Tensor old = y[0];
    y[0] = x;
    return old;
  };
  EXPECT_ERROR(slope(through_an_old_view, tensor(1.0)), "take the view again");
  EXPECT_ERROR(slope([](const Tensor& x) { return x[tensor({0})][0] = 1, x; }, ones({2})), "temporary copy");
  const Tensor weight = leaf(1.0);
  const NoGradGuard no_grad;
  EXPECT_ERROR(slope([&](const Tensor& x) { return weight.copy_(x); }, at(2)), "cannot change a leaf");
  EXPECT_EQ(weight.item(), 1);
}

TEST(ForwardMode, AGuardInsideStopsTangentsAndOneOutsideDoesNot) {
  const auto frozen = [](const Tensor& x) {
    const NoGradGuard no_grad;
    return slope([&](const Tensor& y) { return x * y * y; }, x) / 2;  // x², as a constant
  };
  const auto product = [&](const Tensor& x) { return x * frozen(x); };
  EXPECT_EQ(slope(product, at(3)).item(), 9);
  const NoGradGuard no_grad;
  EXPECT_EQ(slope(product, at(3)).item(), 9);
}

TEST(ForwardMode, GoesThroughGradAndIsDifferentiableByAllThatItUses) {
  const Tensor w = leaf(2.0);
  const Tensor v = leaf(5.0);
  const auto force = [&](const Tensor& x) { return grad(w * pow(x.requires_grad_(), 3), x, {.create_graph = true}); };
  EXPECT_MATCH(stack(grad(jvp(force, at(3), v).derivative, {w, v})), tensor({90, 36}));
  const auto plain = [](const Tensor& x) {
    return value_and_grad([](const Tensor& y) { return pow(y, 3); }, x).derivative;
  };
  EXPECT_EQ(grad(jvp(plain, at(3), v).derivative, v).item(), 18);
  EXPECT_EQ(slope([&](const Tensor& x) { return grad(square(w * x), w); }, at(3)).item(), 24);
  EXPECT_ERROR(slope([&](const Tensor& x) { return square(w * x).backward(), w.grad(); }, at(3)), "use grad(");
  EXPECT_ERROR(slope([&](const Tensor& x) { return w.set_grad(x), x; }, tensor(3.0)), "detach");
}

TEST(ForwardMode, GoesThroughTheBackwardPassOfATapeFromOutside) {
  const Tensor x = randn({3, 4}, kFloat64).requires_grad_();
  const Tensor y = checkpoint([](const Tensor& h) { return softmax(layer_norm(tanh(h), {4}), 0)[1]; }, x);
  const auto pull_back = [&](const Tensor& u) { return grad({y}, {x}, {u}, {.retain_graph = true})[0]; };
  const Tensor v = randn({4}, kFloat64);
  EXPECT_MATCH(jvp(pull_back, ones_like(v), v).derivative, pull_back(v), 1e-12);
}

TEST(ForwardMode, MemoryDoesNotGrowWithTheSteps) {
  const Tensor weight = randn({8, 8}).requires_grad_();
  const auto held_after = [&](int steps, const Tensor& matrix) {
    int64_t held = 0;
    const auto run = [&](Tensor x) {
      for (int i = 0; i < steps; ++i) {
        x = x - value_and_grad([&](const Tensor& y) { return sum(cos(matmul(matrix, y))); }, x).derivative / 9;
        x[i % 8] += softmax(x, 0)[0];
      }
      held = memory_allocated();
      return x;
    };
    return slope(run, ones({8})), held;
  };
  const Tensor constant = weight.detach();
  EXPECT_EQ(held_after(300, constant), held_after(3, constant));
  const NoGradGuard no_grad;
  EXPECT_EQ(held_after(300, weight), held_after(3, weight));
}

TEST(ForwardMode, ALoopOfWritesKeepsOneTangent) {
  const auto filling = [](const Tensor& x) {
    Tensor y = zeros({200000});
    y[0] = x;
    const int64_t before = kernels::shares_offered();
    for (int64_t i = 1; i < 50; ++i) y[i] = y[i - 1] + x;
    EXPECT_EQ(kernels::shares_offered(), before) << "a copy of the whole would be shared out";
    return y[49];
  };
  const Threads two(2);
  EXPECT_EQ(slope(filling, tensor(1.0)).item(), 50);
}

TEST(ForwardMode, ATensorThatEscapesIsItsValue) {
  const Tensor x = leaf({2.0, 3.0});
  Tensor kept;
  slope([&](const Tensor& y) { return kept = y * y; }, x);
  EXPECT_MATCH(slope([&](const Tensor& y) { return y * kept; }, x), tensor({4, 9}));
  kept[0] = 0;
  EXPECT_MATCH(grad(sum(kept), x), tensor({0, 6}));
}

TEST(ForwardMode, AnAnomalyGuardNamesTheOpWhoseTangentIsNotFinite) {
  const AnomalyGuard guard;
  EXPECT_THAT(error_of([] { slope([](const Tensor& x) { return sqrt(x) + 1; }, at(0)); }),
              testing::ContainsRegex("^sqrt: there is infinity.*forward_mode_test"));
}

TEST(Transforms, RefuseTheirTensorsOnAnotherThread) {
  std::string message;
  slope([&](const Tensor& x) { return std::thread([&] { message = error_of([&] { exp(x); }); }).join(), x; }, at(1));
  EXPECT_THAT(message, testing::ContainsRegex("^exp: a tensor from inside jvp .* another thread .*forward_mode_test"));
}

TEST(ForwardMode, RunsLayersWithTheirStateAndRandomDraws) {
  nn::Sequential model(nn::Linear(3, 4), nn::BatchNorm(4), nn::Dropout(0.3), nn::GELU());
  nn::GRU gru(4, 2, {.bidirectional = true});
  nn::MultiheadAttention attention(4, 2);
  for (nn::Module* module : std::initializer_list<nn::Module*>{&model, &gru, &attention}) module->to(kFloat64);
  const auto run = [&](const Tensor& x) { return manual_seed(3), attention(gru(model(x)).output); };
  const Tensor x = randn({5, 3}, kFloat64);
  const Tensor v = randn_like(x);
  const Tensor found = jvp(run, x, v).derivative;
  EXPECT_EQ(model.at<nn::BatchNorm>(1).num_batches_tracked.item(), 1);
  EXPECT_MATCH(found, sum(jacobian(run, x) * v, {2, 3}), 1e-10);
}

}  // namespace
}  // namespace backtape
