// Nothing that a module holds is forgotten, cut off or left stale.

#include "tests/support/support.h"

namespace backtape::nn {
namespace {

template <class Holder>
struct Holding : Module {
  Linear& known = add("known", Linear(2, 2));
  Holder holder;
};

void run_backward(Linear& first, Linear& second) { sum(second(first(ones({2})))).backward(); }

TEST(Ownership, AnUnregisteredLayerIsNoticedHoweverItIsHeld) {
  const auto expect_noticed = [](auto& model, Linear& stray) {
    stray.load_state_dict(stray.state_dict());
    for (const Tensor& parameter : stray.parameters()) init::ones_(parameter);
    const SGD optimizer(model.parameters());
    EXPECT_ERROR(run_backward(model.known, stray), "Holding() holds that layer without having registered it");
    const SGD its_own(stray.parameters());
    run_backward(model.known, stray);
  };
  Holding<std::optional<Linear>> member;
  expect_noticed(member, member.holder.emplace(2, 2));
  Holding<std::vector<Linear>> list;
  expect_noticed(list, list.holder.emplace_back(2, 2));
  Holding<std::unique_ptr<Linear>> pointer;
  expect_noticed(pointer, *(pointer.holder = std::make_unique<Linear>(2, 2)));
}

TEST(Ownership, ASeparateModelRaisesNoAlarm) {
  const auto earlier = std::make_unique<Linear>(2, 2);
  Linear before(2, 2);
  Holding<std::array<Linear*, 2>> model;
  Linear after(2, 2);
  const auto later = std::make_unique<Linear>(2, 2);
  model.holder = {earlier.get(), &after};
  SGD optimizer(model.parameters());
  for (Linear* other : {earlier.get(), &before, &after, later.get()}) {
    run_backward(model.known, *other);
    optimizer.step();
    EXPECT_TRUE(other->weight.grad().defined());
  }
}

TEST(Ownership, AStepRefusesAParameterThatWasReplacedButNotOneThatIsShared) {
  Sequential model{Linear(2, 2), Linear(2, 2)};
  Tensor& weight = model.at<Linear>(1).weight;
  SGD optimizer(model.parameters());
  weight = model.at<Linear>(0).weight;
  optimizer.step();
  for (const bool wanted : {false, true}) {
    weight = eye(2).requires_grad_(wanted);
    EXPECT_ERROR(optimizer.step(), "weight was replaced");
  }
}

TEST(Ownership, AModelThatHasLostAChildCannotBeListedOrSaved) {
  Sequential model{Linear(2, 2)};
  const Sequential thief{std::move(model.at<Linear>(0))};
  EXPECT_ERROR(model.state_dict(), "the module 0 was moved out");
}

static_assert(std::convertible_to<Registered&, Tensor&> && !std::is_constructible_v<Tensor, Registered&> &&
              !std::is_assignable_v<Tensor&, Registered&>);

struct Doubled : Linear {
  using Linear::Linear;
  Tensor forward(const Tensor& x) const { return 2 * Linear::forward(x); }
};

template <class M>
constexpr bool kFitsAListOfLinear = requires(ModuleList<Linear> list, M module) { list.append(std::move(module)); };
static_assert(kFitsAListOfLinear<Linear> && !kFitsAListOfLinear<Doubled>);

TEST(Ownership, ASubclassRunsItsOwnForwardOrIsRefused) {
  Sequential model{Doubled(2, 2)};
  auto& layer = model.at<Doubled>(0);
  EXPECT_MATCH(model(ones({2})), layer.forward(ones({2})));
  EXPECT_ERROR(layer(ones({2})), "Doubled derives from Linear");
  EXPECT_ERROR(model.clone(), "Doubled(2, 2) where the copy has");
}

TEST(Ownership, ArgumentsOutliveTheMembersThatTheyCameFrom) {
  struct Swapping : Layer<Swapping> {
    const Tensor& forward(const Tensor& x, const Tensor& y, Tensor& out) {
      a = x + 10;
      b = y + 10;
      out = x * y;
      return x;  // NOLINT(bugprone-return-const-ref-from-parameter): the mistake under test
    }
    Tensor a = tensor(2);
    Tensor b = tensor(3);
  } model;
  Tensor product;
  EXPECT_EQ(model(model.a, model.b, product).item(), 2);
  EXPECT_EQ(product.item(), 6);
}

TEST(Ownership, ACloneIsExactOrRefused) {
  struct Partly : Layer<Partly> {
    explicit Partly(int width, int more = 0) : Layer(width), total(width + more) {}
    int total;
  };
  EXPECT_ERROR(Partly(1, 2).clone(), "pass all its constructor's arguments on");

  struct Tied : Layer<Tied> {
    explicit Tied(const Tensor& shared) : Layer(shared), a(add_parameter("a", shared)), b(add_parameter("b", shared)) {}
    Tensor& a;
    Tensor& b;
  };
  Tied model(leaf(1.0));
  model.b = leaf(2.0);
  const Tied copy = model.clone();
  init::zeros_(model.a);
  EXPECT_MATCH(stack(copy.parameters()), tensor({1, 2}));
}

TEST(Ownership, ALooseLoadNamesWhatItSkipped) {
  const TempFolder folder;
  data::write_safetensors(folder / "weights", {{{"bias", ones({1})}, {"other", ones({1})}}});
  Linear layer(1, 1);
  const Loaded loaded = load(layer, folder / "weights", false);
  EXPECT_THAT(loaded.missing_keys, testing::ElementsAre("weight"));
  EXPECT_THAT(loaded.unexpected_keys, testing::ElementsAre("other"));
  EXPECT_EQ(layer.bias.item(), 1);
}

TEST(Ownership, AWriteThroughWhatPyTorchWouldViewArrivesOrThrows) {
  Conv2d conv(2, 3, 2);
  const Tensor images = conv(ones({2, 2, 3, 3}));
  sum(images).backward();
  const NoGradGuard no_grad;
  for (const Tensor& whole : {conv.weight, conv.weight.grad(), images, softmax(ones({2, 3}), 0)}) {
    for (Tensor view : {whole.flatten(), whole.reshape({-1, 2})[0], whole.contiguous(), whole.detach().flatten(),
                        whole[Slice(0, 2)].flatten(), Tensor(whole[tensor(1)])}) {
      EXPECT_ERROR(view += 1, "where PyTorch would have a view");
      EXPECT_ERROR(init::ones_(view), "where PyTorch would have a view");
    }
  }
  // These changes are missed by nobody, or miss in PyTorch too.
  Tensor features = conv(ones({2, 2, 3, 3})).flatten(1);
  EXPECT_MATCH(features *= 0, zeros({2, 12}));
  const Tensor matrix = ones({2, 2});
  Tensor copy = matrix.mT().flatten();
  EXPECT_MATCH(copy += 1, full({4}, 2));
}

}  // namespace
}  // namespace backtape::nn
