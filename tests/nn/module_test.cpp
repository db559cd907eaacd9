#include "tests/support/support.h"

namespace backtape::nn {
namespace {

using testing::ElementsAre;

struct Mlp : Module {
  Linear& fc1 = add("fc1", Linear(3, 4));
  Linear& fc2 = add("fc2", Linear(4, 2));
  Tensor forward(const Tensor& x) { return fc2(relu(fc1(x))); }
};

struct Scaled : Layer<Scaled> {
  explicit Scaled(double by = 1) : Layer(by), factor(by) {}
  std::pair<Tensor, double> forward(const Tensor& x) { return {factor * inner(x), factor}; }

  double factor;
  Linear& inner = add("inner", Linear(3, 3));
};

std::vector<std::string> names_in(const Module& model) {
  std::vector<std::string> names;
  for (const auto& [name, parameter] : model.named_parameters()) names.push_back(name);
  return names;
}

static_assert(!std::is_copy_constructible_v<Mlp> && !std::is_copy_constructible_v<Sequential>);

TEST(Module, NamesAndShapesArePyTorchs) {
  const Mlp model;
  EXPECT_THAT(names_in(model), ElementsAre("fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"));
  EXPECT_EQ(model.fc1.weight.shape(), Shape(4, 3));
  EXPECT_THAT(names_in(Linear(2, 2, {.bias = false})), ElementsAre("weight"));
  EXPECT_ERROR(Linear(0, 3), "must be positive");
}

TEST(Module, SequentialsNest) {
#if !defined(__clang__) || __clang_major__ > 19  // Clang 19 calls no constructor for the outer braces
  EXPECT_THAT(names_in(Sequential{Sequential{Linear(2, 2)}}), ElementsAre("0.0.weight", "0.0.bias"));
#endif
  Sequential outer;
  outer.append(Sequential{Linear(2, 2)});
  EXPECT_THAT(names_in(outer), ElementsAre("0.0.weight", "0.0.bias"));
  Sequential model{Sequential{ReLU()}, Sequential{ReLU(), Mlp()}};
  model.append("head", Linear(2, 1, {.bias = false}));
  EXPECT_EQ(names_in(model).front(), "1.1.fc1.weight");
  EXPECT_EQ(model(ones({5, 3})).shape(), Shape(5, 1));
  EXPECT_ERROR(model.append("head", ReLU()), "already");
  EXPECT_ERROR(model.at<ReLU>(-1), "Linear(2, 1)");
}

TEST(Module, AnErrorNamesTheLayersPathAndTheCallersLine) {
  Sequential model{ReLU(), Mlp()};
  EXPECT_THAT(error_of([&] { model(ones({2, 5})); }),
              testing::ContainsRegex(R"(in layer 1.fc1, Linear\(3, 4\): linear: .*\[2, 5\].*module_test.cpp:11)"));
}

TEST(Module, ACloneIsDeepAndDrawsNoRandomNumbers) {
  Sequential model{Mlp(), LeakyReLU(0.3)};
  model.to(kFloat64);
  model.eval();
  model.at<Mlp>(0).fc1.requires_grad_(false);
  const Tensor x = randn({6, 3}, kFloat64);
  const Tensor before = model(x);
  const std::uint64_t state = default_generator().state();
  Sequential copy = model.clone();
  EXPECT_EQ(default_generator().state(), state);
  for (const Tensor& parameter : model.parameters()) init::zeros_(parameter);
  EXPECT_TRUE(identical(copy(x), before));
  EXPECT_FALSE(copy.is_training());
  EXPECT_FALSE(copy.at<Mlp>(0).fc1.weight.requires_grad());
}

TEST(Module, UsersModulesCloneWithTheirArguments) {
  Scaled scaled(7);
  EXPECT_EQ(scaled.clone()(ones({3})).second, 7);
  Mlp model;
  EXPECT_TRUE(identical(nn::clone(model).forward(ones({3})), model.forward(ones({3}))));

  struct Unknown : Module {
    explicit Unknown(double by = 1) : factor(by) {}
    Tensor forward(const Tensor& x) const { return factor * x; }
    double factor;
  };
  EXPECT_ERROR(Sequential{Unknown(2)}.clone(), "cannot make another Unknown");
}

TEST(Module, ASharedWeightIsListedAndSteppedOnceAndStaysSharedInAClone) {
  Sequential model{Linear(1, 1, {.bias = false}), Linear(1, 1, {.bias = false})};
  model.at<Linear>(1).weight = model.at<Linear>(0).weight;
  EXPECT_EQ(model.parameters().size(), 1);
  EXPECT_EQ(model.state_dict().size(), 2);
  EXPECT_EQ(model.clone().parameters().size(), 1);

  const Tensor w = leaf(1.0);
  SGD optimizer({w, w}, {.lr = 0.1});
  w.backward();
  optimizer.step();
  EXPECT_FLOAT_EQ(w.item(), 0.9);
}

TEST(Module, AnOptimizerFollowsAChangeOfType) {
  Mlp model;
  Adam optimizer(model.parameters());
  for (const DType type : {kFloat32, kFloat64}) {
    model.to(type);
    const Tensor before = model.fc2.bias.clone();
    sum(model.forward(ones({3}, type))).backward();
    optimizer.step();
    EXPECT_EQ(model.fc2.bias.dtype(), type);
    EXPECT_MATCH(model.fc2.bias, before - 1e-3, 1e-4);
  }
}

TEST(Module, AStepBeforeBackwardIsAnError) {
  Mlp model;
  SGD optimizer(model.parameters());
  sum(model.forward(ones({3}))).backward();
  const Tensor loss = sum(model.forward(ones({3})));
  optimizer.step();
  EXPECT_ERROR(loss.backward(), "changed in place");
}

TEST(Module, AForgottenLayerDoesNotGoUntrainedInSilence) {
  struct Forgetful : Module {
    Linear forgotten{3, 5};
    Linear& known = add("known", Linear(5, 1));
    Tensor forward(const Tensor& x) { return known(forgotten(x)); }
  } model;
  SGD optimizer(model.parameters());
  EXPECT_ERROR(sum(model.forward(ones({3}))).backward(), "is not part of any model");
  model.forgotten.requires_grad_(false);
  sum(model.forward(ones({3}))).backward();
  optimizer.step();

  Mlp fine_tuned;
  SGD head_only({fine_tuned.fc2.weight});
  sum(fine_tuned.forward(ones({3}))).backward();
  head_only.step();
}

TEST(Module, LoadingNamesEveryFaultAndChangesNothing) {
  Mlp model;
  const StateDict before = nn::clone(model).state_dict();
  StateDict state = Mlp().state_dict();
  state.erase("fc1.bias");
  state["fc2.weight"] = zeros({4, 2});
  state["fc3.bias"] = zeros({1});
  EXPECT_ERROR(model.load_state_dict(state),
               "fc1.bias is missing; fc2.weight has the shape [4, 2], not [2, 4]; fc3.bias is not in the model");
  EXPECT_TRUE(identical(model.state_dict(), before));
  model.load_state_dict({{"fc2.bias", ones({2}, kFloat64)}}, false);
  EXPECT_TRUE(identical(model.fc2.bias, ones({2})));
}

TEST(Module, SurvivesAFile) {
  const TempFolder folder;
  const Mlp model;
  save(model, folder / "model", {{"note", "héllo"}});
  Mlp other;
  EXPECT_EQ(load(other, folder / "model").at("note"), "héllo");
  EXPECT_TRUE(identical(other.state_dict(), model.state_dict()));
  Linear wrong(3, 4);
  EXPECT_ERROR(load(wrong, folder / "model"), folder / "model: the weights do not fit");
}

TEST(Module, ListsHoldNumberedModules) {
  ModuleList<Linear> list(2, 3, 3);
  Tensor x = ones({3});
  for (Linear& layer : list) x = layer(x);
  EXPECT_MATCH(x, list[1](list[0](ones({3}))));
  EXPECT_EQ(names_in(list).back(), "1.bias");
}

TEST(Module, SummaryGivesShapesAndCounts) {
  Mlp model;
  model.fc2.requires_grad_(false);
  EXPECT_THAT(summary(model), HasSubstr("fc1   Linear(3, 4)  weight [4, 3], bias [4]     16\n"));
  EXPECT_THAT(summary(model), HasSubstr("26 parameters, 16 of them trainable"));
}

TEST(Init, HasPyTorchsDeviations) {
  manual_seed(0);
  const Tensor weight = zeros({300, 50, 2}).requires_grad_();
  const auto deviation_after = [&](void (*initialize)(const Tensor&, double), double setting) {
    initialize(weight, setting);
    return backtape::std(weight).item();
  };
  EXPECT_NEAR(deviation_after(init::xavier_uniform_, 2), 2 * std::sqrt(2.0 / 700), 2e-3);
  EXPECT_NEAR(deviation_after(init::xavier_normal_, 1), std::sqrt(2.0 / 700), 1e-3);
  EXPECT_NEAR(deviation_after(init::kaiming_uniform_, 0), std::sqrt(2.0 / 100), 2e-3);
  EXPECT_NEAR(deviation_after(init::kaiming_normal_, 1), 0.1, 2e-3);
  EXPECT_NEAR(amax(abs(Linear(100, 200).weight)).item(), 0.1, 1e-3);
}

}  // namespace
}  // namespace backtape::nn
