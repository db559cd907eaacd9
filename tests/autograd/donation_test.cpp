// An element-wise op may write its result over a temporary.

#include "tests/support/support.h"

namespace backtape {
namespace {

TEST(Donation, ATemporaryGivesItsMemoryToTheResult) {
  const Tensor x = randn({40, 30}).requires_grad_();
  const auto is_reused = [&](const auto& op) {
    Tensor temporary = x * 2;
    const auto* const memory = temporary.data_ptr();
    return op(std::move(temporary)).data_ptr() == memory;
  };
  EXPECT_TRUE(is_reused([](Tensor&& t) { return relu(std::move(t)); }));
  EXPECT_TRUE(is_reused([&](Tensor&& t) { return x + std::move(t); }));
  EXPECT_TRUE(is_reused([](Tensor&& t) { return std::move(t) * 3; }));
  EXPECT_FALSE(is_reused([](Tensor&& t) { return sin(std::move(t)); })) << "backward reads it";
  EXPECT_FALSE(is_reused([&](Tensor&& t) { return std::move(t) * x; })) << "backward reads it";
  EXPECT_FALSE(is_reused([](const Input& t) { return relu(t); })) << "it has a name";
}

TEST(Donation, WhatAnythingElseHoldsIsLeftAlone) {
  const Tensor x = randn({40, 30});
  const Tensor before = x.clone();
  const auto same = [&] { return Tensor(x); };
  relu(same()), relu(x.mT()), relu(x.detach()), same() + 1, 1 - x.reshape({-1});
  EXPECT_TRUE(identical(x, before));
  std::vector<float> buffer(1000, -1);
  relu(from_blob(std::span(buffer), {1000}));
  EXPECT_EQ(buffer[0], -1);

  nn::Sequential model{nn::Identity(), nn::ReLU(), nn::Linear(30, 30), nn::ReLU()};
  Tensor seen;
  model.at(2).register_forward_hook([&](const Tensor& /*input*/, const Tensor& output) { seen = output; });
  model(x);
  EXPECT_TRUE(identical(x, before));
  EXPECT_LT(amin(seen).item(), 0);
}

TEST(Donation, ChangesNoValueGradientOrLayout) {
  const Tensor x = randn({40, 40}, kFloat64).requires_grad_();
  const Tensor row = randn({40}, kFloat64).requires_grad_();
  const auto results = [&](const auto& pass) {
    const Tensor a = tanh(pass(exp(pass(pass(x * 0.1) - row))));
    const Tensor b = x + pass(sigmoid(pass(a.mT() / 3)));
    const Tensor c =
        pass(relu(pass(row - pass(b * 2)))) * pass(checkpoint([&](const Tensor& t) { return -pass(exp(t)); }, a));
    Tensors all = grad(sum(c * c), {x, row});
    all.insert(all.end(), {a, b, c});
    return all;
  };
  const Tensors found = results([](Tensor t) { return t; });
  const Tensors expected =
      results([](const Tensor& t) -> const Tensor& { return t; });  // NOLINT(bugprone-return-const-ref-from-parameter)
  for (size_t i = 0; i < found.size(); ++i) {
    EXPECT_TRUE(identical(found[i], expected[i]));
    EXPECT_EQ(found[i].strides(), expected[i].strides());
  }
}

}  // namespace
}  // namespace backtape
