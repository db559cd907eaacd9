#include "tests/support/support.h"

namespace backtape::nn {
namespace {

TEST(Losses, IgnoredRowsCountForNothingWhateverTheyHold) {
  const Tensor kept = tensor({{0.5, -1.0, 2.0}, {1.0, 0.0, 0.3}});
  const Tensor weight = tensor({1.0, 2.0, 0.5});
  for (const double fault : {0.0, 3e38, HUGE_VAL, -HUGE_VAL, std::nan("")}) {
    for (const ClassLossOptions& options : {ClassLossOptions(),
                                            {.weight = weight},
                                            {.reduction = Reduction::Sum},
                                            {.weight = weight, .label_smoothing = 0.2}}) {
      for (const auto loss : {cross_entropy, nll_loss}) {
        const auto of = [&](const Tensor& scores, const Tensor& labels) {
          return value_and_grad([&](const Tensor& x) { return loss(x, labels, options); }, scores);
        };
        const auto expected = of(kept, tensor({2, 1}));
        const auto found = of(cat({kept, tensor({{fault, -fault, fault}})}), tensor({2, 1, -100}));
        EXPECT_MATCH(found.value, expected.value) << fault;
        EXPECT_MATCH(found.derivative, pad(expected.derivative, {0, 0, 0, 1})) << fault;
        EXPECT_MATCH(of(full({2, 3}, fault), full({2}, -100)).derivative, zeros({2, 3})) << fault;
      }
    }
  }
}

TEST(Losses, CertaintyThatIsRightCostsNothing) {
  const Tensor logits = leaf({INFINITY, -INFINITY, INFINITY, INFINITY});
  const Tensor losses = binary_cross_entropy_with_logits(
      logits, tensor({1, 0, 0, 0}), {.weight = tensor({1, 1, 1, 0}), .reduction = Reduction::None});
  EXPECT_MATCH(losses, tensor({0.0, 0.0, INFINITY, 0.0}));
  EXPECT_MATCH(grad(sum(losses), logits), tensor({0, 0, 1, 0}));
}

TEST(Losses, MetricsLeaveIgnoredLabelsOutForAnyBatchSize) {
  manual_seed(0);
  const Tensor scores = randn({12, 3, 2});
  const Tensor labels = randint(0, 3, {12, 2});
  labels[Slice(0, 4)] = 1;
  const ClassLossOptions options{.weight = tensor({1.0, 5.0, 3.0}), .ignore_index = 1};
  const Tensor counted = labels != 1;
  Identity model;
  for (const int64_t batch : {1, 4, 5, 12}) {
    data::DataLoader loader(data::Dataset(scores, labels), {.batch = batch});
    const Metrics metrics = evaluate(
        model, loader, [&](const data::Batch& one) { return StepResult(cross_entropy(one.x, one.y, options), one.x); });
    EXPECT_NEAR(metrics.loss, cross_entropy(scores, labels, options).item(), 1e-5);
    EXPECT_NEAR(metrics.accuracy, mean((argmax(scores, 1) == labels)[counted]).item(), 1e-6);
  }
}

TEST(Losses, ABatchWithoutLabelsDoesNotStopTraining) {
  Linear model(2, 2);
  SGD optimizer(model.parameters());
  data::DataLoader loader(data::Dataset(eye(2), tensor({-100, 1})));
  const auto step = [&](const data::Batch& batch) { return cross_entropy(model(batch.x), batch.y); };
  const double expected = cross_entropy(model(eye(2)[1]), tensor(1)).item();
  EXPECT_NEAR(train(model, optimizer, loader, step, {.epochs = 1}).epochs[0].training.loss, expected, 1e-6);
}

}  // namespace
}  // namespace backtape::nn
