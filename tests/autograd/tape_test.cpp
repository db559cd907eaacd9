#include <pthread.h>

#include "tests/support/support.h"

namespace backtape {
namespace {

TEST(Tape, UnrelatedLossesDifferentiateInEitherOrder) {
  const Tensor x = leaf(3.0);
  const Tensor first = x * x;
  const Tensor second = 5 * x;
  first.backward();
  EXPECT_EQ(x.grad().item(), 6);
  second.backward();
  EXPECT_EQ(x.grad().item(), 11);
}

TEST(Tape, ASecondBackwardNamesTheOpUnlessTheGraphWasRetained) {
  const Tensor x = leaf(3.0);
  const Tensor y = tanh(x * x);
  y.backward({.retain_graph = true});
  const Tensor once = x.grad().clone();
  y.backward();
  EXPECT_MATCH(x.grad(), 2 * once);
  EXPECT_ERROR(y.backward(), "backward of tanh");
}

TEST(Tape, EntriesGoWithTheirResults) {
  const Tensor w = randn({4, 4}).requires_grad_();
  const int64_t before = memory_allocated();
  for (int i = 0; i < 10; ++i) EXPECT_TRUE(sum(tanh(log_softmax(matmul(w, w), 1))).requires_grad());
  grad(sum(grad(sum(tanh(w)), w, {.create_graph = true})), w, {.create_graph = true});
  EXPECT_EQ(memory_allocated(), before);
}

TEST(Tape, AMillionOpChainNeedsNoStack) {
  const auto chain = [](void* slope) -> void* {
    const Tensor x = leaf(1.0, kFloat64);
    for (const bool differentiate : {true, false}) {
      Tensor y = x;
      for (int i = 0; i < 500000; ++i) y = y * x + 0;
      if (differentiate) y.backward();
    }
    *static_cast<double*>(slope) = x.grad().item();
    return nullptr;
  };
  pthread_attr_t small_stack;
  pthread_attr_init(&small_stack);
  pthread_attr_setstacksize(&small_stack, size_t{256} * 1024);
  pthread_t thread{};
  double slope = 0;
  ASSERT_EQ(pthread_create(&thread, &small_stack, chain, &slope), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&small_stack);
  EXPECT_EQ(slope, 500001);
}

TEST(Tape, ASavedValueThatChangedIsAnError) {
  const Tensor w = leaf({1.0, 2.0});
  Tensor x = tensor({3.0, 4.0});
  const Tensor loss = sum(w * x);
  x[0] = 5;
  EXPECT_ERROR(loss.backward(), "changed in place");
}

TEST(Tape, AnExceptionInBackwardLeaksNothing) {
  const Tensor x = leaf({1.0, 2.0});
  const int64_t before = memory_allocated();
  {
    const Tensor y = exp(x);
    y.register_hook([](const Tensor&) -> Tensor { fail("planted"); });
    EXPECT_ERROR(sum(y * x).backward(), "planted");
  }
  EXPECT_EQ(memory_allocated(), before);
  EXPECT_TRUE(is_grad_enabled());
  sum(x * x).backward();
  EXPECT_MATCH(x.grad(), 2 * x);
}

TEST(Tape, NoGradAndDetachCutTheGraph) {
  const Tensor x = leaf(2.0);
  {
    const NoGradGuard guard;
    EXPECT_FALSE((x * x).requires_grad());
  }
  (x * x.detach()).backward();
  EXPECT_EQ(x.grad().item(), 2);
  EXPECT_ERROR(x.detach().backward(), "does not require a gradient");
  EXPECT_ERROR(leaf({1.0, 2.0}).backward(), "needs an upstream gradient");
}

TEST(Tape, OnlyLeavesAndRetainedResultsKeepGradients) {
  const Tensor x = leaf(2.0);
  const Tensor kept = relu(3 * x);
  const Tensor dropped = kept * kept;
  kept.retain_grad();
  dropped.backward();
  EXPECT_EQ(kept.grad().item(), 12);
  EXPECT_FALSE(dropped.grad().defined());
}

TEST(Tape, AGradientOutlastsFreezingAndAChangeInPlace) {
  const Tensor x = leaf({1.0, 2.0});
  const Tensor y = x + 1;
  y.retain_grad();
  y[0] *= 4;
  sum(3 * y).backward();
  EXPECT_MATCH(y.grad(), tensor({3, 3}));
  EXPECT_MATCH(x.requires_grad_(false).grad(), tensor({12, 3}));
}

TEST(Tape, AViewThatIsWatchedSeesTheGradientsOfItsParts) {
  const Tensor x = ones({2, 500}).requires_grad_();
  const Tensor row = x[1];
  EXPECT_EQ(grad(5 * row[7], row, {.retain_graph = true})[7].item(), 5);
  row.retain_grad();
  (5 * row[7]).backward();
  EXPECT_MATCH(x.grad()[1], row.grad());
}

TEST(Tape, RulesRunOnlyForInputsThatNeedThem) {
  const Tensor a = leaf(1.0);
  const Tensor b = leaf(1.0);
  int calls = 0;
  const auto counted = [&](const Tensor& upstream) { return ++calls, upstream; };
  const auto op = [&](const Tensor& x, const Tensor& y) {
    return record("op", tensor(0.0), wrt(x, counted), wrt(y, counted));
  };
  op(a, b.detach()).backward();
  EXPECT_EQ(calls, 1);
  grad(op(a, b), b);
  EXPECT_EQ(calls, 2);
  EXPECT_FALSE(b.grad().defined());
}

TEST(Tape, GivesSecondDerivatives) {
  const Tensor x = leaf(0.5, kFloat64);
  const Tensor slope = grad(tanh(x * x), x, {.create_graph = true});
  EXPECT_NEAR(grad(slope, x).item(), 1.4196, 1e-4);
}

TEST(Tape, GradRefusesAnUnusedInputUnlessAllowed) {
  const Tensor x = leaf(1.0);
  const Tensor unused = leaf({1.0, 2.0});
  EXPECT_ERROR(grad(x * x, unused), "allow_unused");
  EXPECT_MATCH(grad(x * x, unused, {.allow_unused = true}), zeros({2}));
}

TEST(Tape, LeavesNeverShareAGradientBuffer) {
  const Tensor a = leaf({1.0, 1.0});
  const Tensor b = leaf({1.0, 1.0});
  const Tensor upstream = tensor({1.0, 2.0});
  relu(a + b).backward(upstream);
  a.grad().zero_();
  EXPECT_MATCH(b.grad(), tensor({1, 2}));
  EXPECT_MATCH(upstream, tensor({1, 2}));
}

TEST(Tape, HooksReplaceGradientsUntilRemoved) {
  const Tensor x = leaf(1.0);
  const HookHandle hook = x.register_hook([](const Tensor& upstream) { return 10 * upstream; });
  (x + x).backward();
  EXPECT_EQ(x.grad().item(), 20);
  hook.remove();
  (x + x).backward();
  EXPECT_EQ(x.grad().item(), 22);
}

TEST(Tape, BackwardIsReentrant) {
  const Tensor x = leaf(3.0);
  const Tensor other = leaf(4.0);
  record("op", tensor(0.0),
         wrt(x,
             [&](const Tensor& upstream) {
               const GradModeGuard recording(true);
               return upstream * grad(other * other, other);
             }))
      .backward();
  EXPECT_EQ(x.grad().item(), 8);
}

TEST(Tape, ErrorsNameTheOpTheShapesAndTheCallersLine) {
  const std::string message = error_of([] { matmul(ones({2, 3}), ones({4, 5})); });
  EXPECT_THAT(message, HasSubstr(fmt::format("tape_test.cpp:{}", __LINE__ - 1)));
  EXPECT_THAT(message, HasSubstr("matmul: cannot multiply [2, 3] by [4, 5]"));
  EXPECT_THAT(error_of([] { ones({2}) + ones({3}); }), testing::ContainsRegex("add: .*tape_test.cpp"));
}

}  // namespace
}  // namespace backtape
