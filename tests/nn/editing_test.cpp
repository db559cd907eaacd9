// Changing a model once it is built: replaced children, forward hooks and functions as layers.

#include "tests/support/support.h"

namespace backtape::nn {
namespace {

struct Classifier : Layer<Classifier> {
  Linear& body = add("body", Linear(3, 4));
  ReLU& activation = add("activation", ReLU());
  Linear& head = add("head", Linear(4, 2));
  Tensor forward(const Tensor& x) { return head(activation(body(x))); }
};

struct LoRA : Layer<LoRA> {
  explicit LoRA(Linear frozen)
      : base(add("base", std::move(frozen))),
        down(add("down", Linear(base.weight.size(1), 1, {.bias = false}))),
        up(add("up", Linear(1, base.weight.size(0), {.bias = false}))) {
    base.requires_grad_(false);
  }
  Tensor forward(const Tensor& x) { return base(x) + up(down(x)); }

  Linear& base;
  Linear& down;
  Linear& up;
};

std::vector<std::string> parameter_names(const Module& model) {
  std::vector<std::string> names;
  for (const auto& [name, parameter] : model.named_parameters()) names.push_back(name);
  return names;
}

TEST(Replace, ANewHeadTakesOverTheOldOnesReferencesNameAndMode) {
  Classifier model;
  model.eval();
  const std::vector<std::string> names = parameter_names(model);
  EXPECT_EQ(&model.replace("head", Linear(4, 7)), &model.head);
  EXPECT_EQ(model.head.path(), "head");
  EXPECT_FALSE(model.head.is_training());
  EXPECT_EQ(parameter_names(model), names);
  const Tensor x = randn({5, 3});
  EXPECT_EQ(model(x).shape(), Shape(5, 7));
  Classifier moved = std::move(model);
  EXPECT_TRUE(identical(moved.clone()(x), moved(x)));
}

TEST(Replace, AnotherTypeGetsTheOldLayersCalls) {
  Classifier model;
  const Tensor x = randn({5, 3});
  const Tensor plain = model.body(x);
  LoRA& lora = model.replace("body", LoRA(model.body.clone()));
  EXPECT_MATCH(model(x), model.head(relu(plain + lora.up(lora.down(x)))));
  EXPECT_THAT(parameter_names(model), testing::IsSupersetOf({"body.base.weight", "body.up.weight", "head.bias"}));
  SGD optimizer(model.parameters());
  sum(model(x)).backward();
  optimizer.step();
  EXPECT_TRUE(lora.up.weight.grad().defined() && !lora.base.weight.grad().defined());
  EXPECT_ERROR(model.body.forward(x), "undefined");
  model.replace("body", Sequential(Linear(3, 4), Tanh()));
  EXPECT_MATCH(model(x), model.head(relu(model.get_submodule<Sequential>("body")(x))));
  EXPECT_TRUE(identical(model.clone()(x), model(x)));
}

TEST(Replace, ASequentialTakesAnyTypeAtAnyDepth) {
  Sequential model(Sequential(Linear(3, 4), ReLU()), Linear(4, 2));
  model.replace("0.1", Identity());
  const Tensor x = randn({5, 3});
  const Tensor hidden = model.get_submodule<Linear>("0.0")(x);
  EXPECT_MATCH(model.clone()(x), model.at<Linear>(1)(hidden));
  LoRA& lora = model.replace("1", LoRA(std::move(model.at<Linear>(1))));
  EXPECT_MATCH(model(x), lora(hidden));
}

TEST(Replace, RefusesWhatCouldGoUnnoticed) {
  Classifier model;
  EXPECT_ERROR(model.replace("neck", ReLU()), "there is no module neck");
  EXPECT_ERROR(model.replace("", Classifier()), "below this one");
  EXPECT_ERROR(model.replace("activation", GELU()), "only a layer that has weights");
  EXPECT_ERROR(model.replace("head", LSTM(4, 2)), "one tensor to one tensor");
  EXPECT_ERROR(model.get_submodule<Conv2d>("head"), "head is Linear(4, 2)");
  ModuleList<Linear> list(2, 3, 3);
  EXPECT_ERROR(list.replace("0", Identity()), "all have one type");
  list.replace("0", Linear(3, 5));
  EXPECT_EQ(list[0].weight.shape(), Shape(5, 3));

  SGD optimizer(model.parameters());
  model.replace("head", Linear(4, 7));
  EXPECT_ERROR(optimizer.step(), "replaced after the optimizer was made");
  optimizer.add_param_group(model.head.parameters());
  EXPECT_NO_THROW(optimizer.step());
  EXPECT_ERROR(model.replace("body", LoRA(std::move(model.body))), "clone()");
}

TEST(ForwardHooks, SeeOrReplaceTheOutputUntilRemoved) {
  Classifier model;
  const Tensor x = randn({5, 3});
  const Tensor plain = model(x);
  Tensor features;
  model.get_submodule("head").register_forward_hook(
      [&](const Tensor& input, const Tensor& /*output*/) { features = input; });
  const HookHandle doubling =
      model.head.register_forward_hook([](const Tensor& /*input*/, const Tensor& y) { return 2 * y; });
  EXPECT_MATCH(model(x), 2 * plain);
  EXPECT_MATCH(features, relu(model.body(x)));
  EXPECT_MATCH(grad(sum(model(x)), model.head.bias), full({2}, 10));
  EXPECT_MATCH(model.clone()(x), 2 * plain);
  doubling.remove();
  EXPECT_MATCH(model(x), plain);
}

TEST(Hooks, KeepTheirOwnStateFromCallToCall) {
  const auto counting = [calls = 0](const auto&... tensors) mutable { return Tensors{tensors...}.back() * ++calls; };
  Identity layer;
  layer.register_forward_hook(counting);
  const Tensor x = leaf(1.0);
  x.register_hook(counting);
  for (const int expected : {1, 4, 9}) EXPECT_EQ(grad(layer(x), x).item(), expected);
}

TEST(ForwardHooks, AreNeverSkipped) {
  struct Plain : Module {
    static Tensor forward(const Tensor& x) { return x; }
  };
  const auto negating = [](const Tensor& /*input*/, const Tensor& y) { return -y; };
  EXPECT_ERROR(Plain().register_forward_hook(negating), "would never run");
  Sequential model;
  model.append(Plain()).register_forward_hook(negating);
  EXPECT_EQ(model(tensor(2.0)).item(), -2);
  LSTM lstm(2, 2);
  const HookHandle handle = lstm.register_forward_hook(negating);
  EXPECT_ERROR(lstm(ones({3, 2})), "from a tensor to a tensor");
  handle.remove();
  EXPECT_EQ(lstm(ones({3, 2})).output.shape(), Shape(3, 2));
}

TEST(Functional, ASequentialTakesLambdasAndOps) {
  Sequential model(Linear(3, 4), [](const Tensor& x) { return 3 * x; }, relu, Linear(4, 2));
  model.append("last", [](const auto& x) { return mean(x, 0); });
  EXPECT_THAT(parameter_names(model), testing::ElementsAre("0.weight", "0.bias", "3.weight", "3.bias"));
  const Tensor x = randn({5, 3});
  EXPECT_MATCH(model.clone()(x), mean(model.at<Linear>(3)(relu(3 * model.at<Linear>(0)(x))), 0));
}

}  // namespace
}  // namespace backtape::nn
