#include "tests/support/support.h"

namespace backtape::nn {
namespace {

using MakeSchedule = Schedule (*)(Optimizer&);

const MakeSchedule kSchedules[] = {
    [](Optimizer& of) { return StepLR(of, 2, 0.5); }, [](Optimizer& of) { return LinearLR(of, 0, 4); },
    [](Optimizer& of) { return CosineAnnealingLR(of, 9, {.warmup_steps = 2}); },
    [](Optimizer& of) { return OneCycleLR(of, 12); },
    [](Optimizer& of) { return LambdaLR(of, [](int64_t steps) { return steps == 3 ? 0 : 1 / (1.0 + steps); }); }};

struct Trial {
  double& rate(size_t group = 0) { return optimizer.param_groups()[group].lr; }

  Linear model{1, 1};
  SGD optimizer{model.parameters(), {.lr = 2}};
};

double factor_of(MakeSchedule make, int64_t steps) {
  Trial alone;
  make(alone.optimizer).seek(steps);
  return alone.rate() / 2;
}

TEST(Schedules, AnyTwoMultiply) {
  for (const MakeSchedule first : kSchedules) {
    for (const MakeSchedule second : kSchedules) {
      Trial trial;
      Schedule both[] = {first(trial.optimizer), second(trial.optimizer)};
      for (int64_t steps = 1; steps < 12; ++steps) {
        for (Schedule& schedule : both) schedule.step();
        ASSERT_NEAR(trial.rate(), 2 * factor_of(first, steps) * factor_of(second, steps), 1e-12) << steps;
      }
    }
  }
}

TEST(Schedules, GoOnFromARateSetByHand) {
  for (const MakeSchedule make : kSchedules) {
    Trial trial;
    Schedule schedule = make(trial.optimizer);
    schedule.seek(5);
    trial.rate() = 0.3;
    schedule.step();
    EXPECT_NEAR(trial.rate(), 0.3 * factor_of(make, 6) / factor_of(make, 5), 1e-12);
  }
}

TEST(Schedules, ALaterGroupStartsFromItsOwnRate) {
  Trial trial;
  Schedule decay = StepLR(trial.optimizer, 3, 0.1);
  decay.seek(4);
  trial.optimizer.add_param_group({leaf(0.0)});
  decay.step();
  EXPECT_EQ(trial.rate(1), 2);
  decay.step();
  EXPECT_NEAR(trial.rate(1), 0.2, 1e-12);

  Trial rising;
  Schedule cycle = OneCycleLR(rising.optimizer, 10);
  rising.optimizer.add_param_group({leaf(0.0)}, {.lr = 0.5});
  cycle.seek(2);
  EXPECT_NEAR(rising.rate(1), 0.5, 1e-12);
}

TEST(Schedules, SurviveACheckpointAtAnyStep) {
  const TempFolder folder;
  for (const MakeSchedule make : kSchedules) {
    for (int64_t stop = 0; stop < 6; ++stop) {
      Trial whole;
      Schedule schedule = make(whole.optimizer);
      for (int64_t i = 0; i < stop; ++i) schedule.step(), whole.rate() *= 0.9;
      save_checkpoint({whole.model, whole.optimizer, nullptr, &schedule}, folder / "state");

      Trial resumed;
      resumed.rate() = 7;
      Schedule before = make(resumed.optimizer);
      load_checkpoint({resumed.model, resumed.optimizer, nullptr, &before}, folder / "state");
      Trial by_hand;
      by_hand.optimizer.load_state_dict(whole.optimizer.state_dict());
      Schedule after = make(by_hand.optimizer);
      after.seek(stop);
      for (Schedule* one : {&schedule, &before, &after}) one->step();
      EXPECT_EQ(resumed.rate(), whole.rate());
      EXPECT_NEAR(by_hand.rate(), whole.rate(), 1e-12);
    }
  }
}

TEST(Schedules, FollowTheirOptimizerUntilItEnds) {
  std::vector<Optimizer> optimizers;
  optimizers.push_back(SGD({leaf(0.0)}, {.lr = 3}));
  Schedule schedule = StepLR(optimizers[0], 1, 0.5);
  optimizers.reserve(99);
  schedule.step();
  EXPECT_EQ(optimizers[0].param_groups()[0].lr, 1.5);
  optimizers.clear();
  EXPECT_ERROR(schedule.step(), "destroyed or replaced");
}

template <class Number>
constexpr bool kCountsSteps =
    requires(Optimizer& of, Number n) { StepLR(of, n); } || requires(Optimizer& of, Number n) { OneCycleLR(of, n); } ||
    requires(Optimizer& of, Number n) { CosineAnnealingLR(of, n); };
static_assert(kCountsSteps<size_t> && !kCountsSteps<double>);

TEST(Schedules, LinearLRTakesPyTorchsArguments) {
  Trial trial;
  LinearLR(trial.optimizer, 1.0, 0.5, 10).seek(4);
  EXPECT_NEAR(trial.rate(), 1.6, 1e-12);
  EXPECT_NEAR(factor_of([](Optimizer& of) { return LinearLR(of); }, 1), 7.0 / 15, 1e-12);
  EXPECT_ERROR(LinearLR(trial.optimizer, 0.5, 1), "write 1.0 for an end factor");
}

}  // namespace
}  // namespace backtape::nn
