#include "tests/support/lion.h"
#include "tests/support/support.h"

namespace backtape::nn {
namespace {

TEST(OwnOptimizer, HasGroupsAndSchedulesAlsoOnceMovedIntoTheBase) {
  const Tensor a = ones({}, kFloat64).requires_grad_();
  const Tensor b = ones({}, kFloat64).requires_grad_();
  Optimizer optimizer = make_optimizer("sgd", {a});
  optimizer = Lion({a});
  optimizer.add_param_group({b}, {.lr = 0.1});
  Schedule schedule = StepLR(optimizer, 1, 0.5);
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    (a + b).backward();
    optimizer.step();
    schedule.step();
  }
  const double travel = std::tanh(1) + 0.5 * std::tanh(1.09);
  EXPECT_NEAR(a.item(), 1 - 0.01 * travel, 1e-12);
  EXPECT_NEAR(b.item(), 1 - 0.1 * travel, 1e-12);
}

TEST(OwnOptimizer, ResumesExactlyFromACheckpoint) {
  const TempFolder folder;
  const data::Dataset dataset(randn({20, 3}), randn({20, 2}));
  const auto weights_after = [&](int64_t epochs, bool resume) {
    manual_seed(1);
    Linear model(3, 2);
    Lion optimizer(model.parameters());
    if (!resume) optimizer.param_groups()[0].extra["softness"] = 0.3;
    data::DataLoader loader(dataset, {.batch = 8, .shuffle = true});
    train(model, optimizer, loader, [&](const data::Batch& batch) { return mse_loss(model(batch.x), batch.y); },
          {.epochs = epochs, .checkpoint = folder.path / "run", .resume = resume});
    return model.weight.detach();
  };
  const Tensor straight = weights_after(4, false);
  EXPECT_FALSE(identical(weights_after(2, false), straight));
  EXPECT_TRUE(identical(weights_after(4, true), straight));
}

TEST(OwnOptimizer, RefusesAnotherOnesState) {
  const Tensors params = {leaf({1.0, 2.0})};
  Lion lion(params);
  EXPECT_ERROR(lion.load_state_dict(Adam(params).state_dict()), "another kind");
  EXPECT_ERROR(Adam(params).load_state_dict(lion.state_dict()), "another kind");
  EXPECT_ERROR(Lion({leaf(1.0)}).load_state_dict(lion.state_dict()), "other shapes");
}

TEST(FusedUpdate, RefusesTensorsThatDoNotFit) {
  const Tensor weights = ones({2, 3});
  fused_update_(weights, arange(6.0).reshape({3, 2}).mT(), {}, {}, {.lr = 1});
  EXPECT_MATCH(weights, tensor({{1, -1, -3}, {0, -2, -4}}));
  EXPECT_ERROR(fused_update_(weights, ones({3}), {}, {}, {}), "does not fit");
  EXPECT_ERROR(fused_update_(weights, weights, zeros({3, 2}).mT(), {}, {}), "does not fit");
  EXPECT_ERROR(fused_update_(weights, weights.to(kFloat64), {}, {}, {}), "types");
  EXPECT_ERROR(fused_update_(ones({1}).expand({3}), ones({3}), {}, {}, {}), "gaps or repeats");
}

}  // namespace
}  // namespace backtape::nn
