// L-BFGS, plateaus, averages and initializers; and the state of the newer layers.

#include "tests/support/support.h"

namespace backtape::nn {
namespace {

Tensor minimum_from(const Literal& start, const std::function<Tensor(const Tensor&)>& function, int steps = 3) {
  Tensor x = leaf(start, kFloat64);
  LBFGS optimizer({x});
  for (int i = 0; i < steps; ++i) {
    optimizer.step([&] {
      Tensor loss = function(x);
      loss.backward();
      return loss;
    });
  }
  return x;
}

Tensor rosenbrock(const Tensor& x) {
  return (100 * square(x[Slice(1)] - square(x[Slice(0, -1)])) + square(1 - x[Slice(0, -1)])).sum();
}

TEST(Lbfgs, StaysInTheDomainAndNeedsNoCurvature) {
  EXPECT_NEAR(minimum_from(10, [](const Tensor& x) { return x - log(x); }).item(), 1, 1e-4);
  EXPECT_NEAR(minimum_from(5, [](const Tensor& x) { return huber(x); }).item(), 0, 1e-4);
  EXPECT_EQ(minimum_from(0, square).item(), 0);
  EXPECT_NEAR(minimum_from(10, [](const Tensor& x) { return x - 2 * x.reshape(1, 1).cholesky().log().sum(); }).item(),
              1, 1e-4);
  EXPECT_MATCH(minimum_from({-1.2, 1.0, -1.2, 1.0, 0.5, 0.5}, rosenbrock, 6), ones({6}), 1e-4);
  EXPECT_ERROR(minimum_from(-1, log), "before the first step");
}

TEST(Lbfgs, ResumesFromItsStateAndLeavesNoTrialBehind) {
  const Tensor x = leaf({-1.2, 1.0}, kFloat64);
  int calls_left = -1;
  const auto closure = [&] {
    require(calls_left-- != 0, "interrupted");
    Tensor loss = rosenbrock(x);
    loss.backward();
    return loss;
  };
  LBFGS optimizer({x}, {.max_iter = 5});
  EXPECT_NEAR(optimizer.step(closure).item(), 24.2, 1e-9);
  const auto [state, place] = std::pair(optimizer.state_dict(), x.detach().clone());
  calls_left = 1;
  EXPECT_ERROR(optimizer.step(closure), "interrupted");
  EXPECT_TRUE(identical(x, place));
  optimizer.step(closure);
  const Tensor expected = x.detach().clone();
  x.detach().copy_(place);
  LBFGS resumed({x}, {.max_iter = 5});
  resumed.load_state_dict(state);
  resumed.step(closure);
  EXPECT_TRUE(identical(x, expected));
  EXPECT_ERROR(resumed.step([&] { return rosenbrock(x); }), "call backward()");
}

TEST(Plateau, CutsAfterItsPatienceAndThenCoolsDown) {
  SGD optimizer({leaf(1.0)}, {.lr = 1});
  const PlateauOptions options{.mode = PlateauMode::Max, .factor = 0.5, .patience = 1, .cooldown = 1, .min_lr = 0.2};
  ReduceLROnPlateau plateau(optimizer, options);
  std::vector<double> rates;
  for (const double metric : {1.0, 2.0, 2.0, 2.0001, 1.0, 1.0, double{NAN}, 1.0, 1.0, 1.0}) {
    ReduceLROnPlateau resumed(optimizer, options);
    resumed.load_state_dict(plateau.state_dict());
    (plateau = resumed).step(metric);
    rates.push_back(optimizer.param_groups()[0].lr);
  }
  EXPECT_THAT(rates, testing::ElementsAre(1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2));
}

TEST(Averages, FollowTheWeightsAndCopyTheBuffers) {
  BatchNorm1d model(1);
  AveragedModel even(model.clone());
  AveragedModel moving(model.clone(), {.decay = 0.9});
  for (const double value : {1, 2, 6}) {
    init::constant_(model.weight, value), init::constant_(model.running_mean, value);
    even.update_parameters(model), moving.update_parameters(model);
  }
  EXPECT_MATCH(cat({even.module.weight, moving.module.weight, even.module.running_mean}), tensor({3.0, 1.59, 6.0}));
  EXPECT_EQ(even.state_dict().at("n_averaged").item(), 3);
  even.eval();
  EXPECT_NEAR(even(tensor({{7.0}})).item(), 3, 1e-4);
}

TEST(Initializers, AreOrthogonalOrTruncated) {
  manual_seed(0);
  for (const Shape& shape : {Shape(5, 3), Shape(3, 2, 4)}) {
    const Tensor weight = empty(shape);
    init::orthogonal_(weight, 2);
    EXPECT_MATCH(linalg::svdvals(weight.flatten(1)), full({3}, 2));
  }
  const Tensor values = empty({100000});
  init::trunc_normal_(values, 1, 2, 1, 100);
  EXPECT_GE(values.min().item(), 1);
  EXPECT_NEAR(values.mean().item(), 1 + 2 * std::sqrt(2 / M_PI), 0.02);
  EXPECT_ERROR(init::trunc_normal_(values, 100), "next to nothing");
}

TEST(Layers, PaddingDoesNotReachARecurrence) {
  const auto check = [](auto layer, const auto& h_of) {
    const Tensor clean = randn({3, 2, 4});
    const Tensor x = clean.clone();
    x[{Slice(1), 0}] = NAN;
    const auto [output, state] = layer(x.requires_grad_(), {}, tensor({1, 3}));
    for (const int64_t example : {0, 1}) {
      const auto alone = layer(clean[{Slice(0, 1 + 2 * example), example}]);
      EXPECT_MATCH(output[{Slice(0, 1 + 2 * example), example}], alone.output);
      EXPECT_MATCH(h_of(state).select(1, example), h_of(alone.state));
    }
    (output.sum() + h_of(state).sum()).backward();
    EXPECT_MATCH(output[{Slice(1), 0}], zeros({2, 10}));
    EXPECT_MATCH(x.grad()[{Slice(1), 0}], zeros({2, 4}));
    EXPECT_TRUE(grads_are_finite(layer.parameters()));
    EXPECT_ERROR(layer(clean, {}, tensor({0, 3})), "a length is not from 1");
  };
  check(LSTM(4, 5, {.num_layers = 2, .bidirectional = true}), [](const LSTMState& state) { return state.h + state.c; });
  check(GRU(4, 5, {.bidirectional = true}), std::identity());
  check(RNN(4, 5, {.nonlinearity = Nonlinearity::ReLU, .bidirectional = true}), std::identity());
}

TEST(Layers, HaveTheirOwnDefaults) {
  InstanceNorm1d norm(1);
  norm.eval();
  EXPECT_MATCH(norm(tensor({{1.0, 3.0}})), tensor({{-1, 1}}));
  EXPECT_TRUE(norm.state_dict().empty());
  manual_seed(0);
  const ConvTranspose2d layer(400, 6, 1, {.groups = 2});
  EXPECT_EQ(layer.weight.shape(), Shape(400, 3, 1, 1));
  EXPECT_NEAR(layer.weight.abs().max().item(), 1 / std::sqrt(3), 0.01);
  const Tensor dropped = Dropout2d(0.25)(ones({50, 40, 2, 3}));
  EXPECT_MATCH(dropped.amax({2, 3}), dropped.amin({2, 3}));
  EXPECT_NEAR((dropped == 0).mean().item(), 0.25, 0.03);
  EXPECT_ERROR(TransformerEncoderLayer(4, 2)(ones({3, 5})), "fitting_test.cpp");
}

TEST(Losses, OfProbabilitiesTakeTheEnds) {
  const Tensor p = leaf({0.0, 1.0, 0.0});
  const Tensor losses = binary_cross_entropy(p, tensor({0.0, 1.0, 1.0}), {.reduction = Reduction::None});
  EXPECT_MATCH(losses, tensor({0, 0, 100}));
  EXPECT_TRUE(all_finite(grad(losses.sum(), p)));
  EXPECT_ERROR(BCELoss()(tensor({1.5}), ones({1})), "with_logits");
  EXPECT_MATCH(KLDivLoss({Reduction::Sum})(log(tensor({0.0, 0.5})), tensor({0.0, 1.0})), tensor(M_LN2));
}

}  // namespace
}  // namespace backtape::nn
