// Each test starts this program again under mpirun, where only the test of the same name in `OnEachRank`
// runs.

#include <backtape/autograd/cpu/platform.h>
#include <backtape/distributed/data_parallel.h>

#include <csignal>

#include "tests/apps/command.h"
#include "tests/support/lion.h"

namespace backtape::distributed {
namespace {

const std::string kMpirun = "timeout 120 mpirun --allow-run-as-root --oversubscribe --mca mpi_yield_when_idle 1";

struct Ranks : AppTest {
  Outcome on_ranks(int count, const std::string& test) const {
    return shell(fmt::format(
        "{} -n {} '{}' --gtest_color=no --gtest_also_run_disabled_tests --gtest_filter=OnEachRank.DISABLED_{}", kMpirun,
        count, std::filesystem::read_symlink("/proc/self/exe").string(), test));
  }
};

/// Trains alone or in a world. The last batch has 1, 3, 5 or 7 examples, and one layer is never used. The last of
/// those runs has an optimizer of a user's own.
std::pair<nn::StateDict, nn::History> trained(World* world, int64_t examples) {
  manual_seed(world != nullptr ? world->rank() : 0);
  nn::Sequential model{nn::Flatten(), nn::Linear(120, 9), nn::Tanh(), nn::Linear(9, 3), nn::Linear(3, 3)};
  model.to(kFloat64);
  const auto [pictures, labels] = bars(examples, 1);
  data::DataLoader loader(data::Dataset(pictures, labels, {1.0 / 255, kFloat64}),
                          {.batch = 16, .shuffle = true, .augment = data::random_shift(1)});
  nn::Optimizer optimizer = nn::AdamW(model.parameters(), {.lr = 0.01});
  if (examples > 53) optimizer = nn::Lion(model.parameters());
  std::optional<DataParallel> parallel;
  if (world != nullptr) parallel.emplace(*world, model, loader, DataParallelOptions{.bucket_bytes = 100});
  const auto step = [&](const data::Batch& batch) {
    Tensor x = batch.x;
    for (int i = 0; i < 4; ++i) x = model.forward(x, i);
    nn::cross_entropy(2 * x, batch.y).backward({.retain_graph = true});  // gradients add up over passes
    return nn::StepResult(nn::cross_entropy(x, batch.y), x);
  };
  const nn::History history = nn::train(model, optimizer, loader, step, {.epochs = 3, .clip_norm = 1});
  return {model.state_dict(), history};
}

TEST(OnEachRank, DISABLED_FollowsOneProcess) {
  World world;
  ASSERT_GT(world.size(), 1);
  for (const int64_t examples : {49, 51, 53, 55}) {
    const auto [alone, own_history] = trained(nullptr, examples);
    const auto [together, history] = trained(&world, examples);
    for (const auto& [name, values] : alone) EXPECT_MATCH(together.at(name), values, 1e-10) << name;
    EXPECT_NEAR(history.epochs[2].training.loss, own_history.epochs[2].training.loss, 1e-10);
    EXPECT_NEAR(history.epochs[0].training.accuracy, own_history.epochs[0].training.accuracy, 1e-10);
  }
}

using Loss = std::function<Tensor(const Tensor& scores, const Tensor& labels, const DataParallel* parallel)>;

/// The state after some plain steps with batch norm and dropout. The last batch is too small for every rank.
nn::StateDict stepped(World* world, const Loss& loss) {
  manual_seed(0);
  nn::Sequential model{nn::Conv1d(12, 4, 3), nn::BatchNorm1d(4), nn::Tanh(),
                       nn::Flatten(),        nn::Dropout(0.3),   nn::Linear(32, 3)};
  model.to(kFloat64);
  const auto [pictures, labels] = bars(25, 1);
  data::DataLoader loader(data::Dataset(pictures, labels.masked_fill_(arange(25) < 6, 0), {1.0 / 255, kFloat64}),
                          {.batch = 11});
  nn::SGD optimizer(model.parameters(), {.lr = 0.05});
  std::optional<DataParallel> parallel;
  if (world != nullptr) parallel.emplace(*world, model, loader);
  for (const auto& [x, y] : loader) {
    optimizer.zero_grad();
    const Tensor scores = checkpoint([&](const Tensor& input) { return model(input); }, x);
    (loss(scores, y, parallel ? &*parallel : nullptr) + sum(square(model.at<nn::Linear>(-1).weight))).backward();
    optimizer.step();
  }
  return model.state_dict();
}

TEST(OnEachRank, DISABLED_EveryLossFollowsOneProcess) {
  World world;
  using nn::Reduction;
  const Tensor weight = tensor({1.0, 4.0, 0.5});
  const std::vector<Loss> losses = {
      [](auto& x, auto& y, auto*) { return nn::cross_entropy(x, y, {.reduction = Reduction::Sum}); },
      [&](auto& x, auto& y, auto*) { return nn::cross_entropy(x, y, {.weight = weight, .label_smoothing = 0.1}); },
      [](auto& x, auto& y, auto*) { return nn::cross_entropy(x, y, {.ignore_index = 0}); },
      [](auto& x, auto& y, auto*) { return sqrt(nn::mse_loss(x, one_hot(y, 3))); },
      [](auto& x, auto& y, auto*) { return nn::l1_loss(x[y > 0], zeros_like(x[y > 0]), {Reduction::Sum}); },
      [](auto& x, auto& /*y*/, auto*) { return mean(sum(square(x), 1)); },
      [](auto& x, auto& y, auto* parallel) {
        const auto total = [&](const Tensor& terms) { return parallel ? parallel->batch_sum(terms) : sum(terms); };
        return total(square(x) * y.unsqueeze(1)) / (1 + total(y));
      }};
  for (size_t i = 0; i < losses.size(); ++i) {
    const nn::StateDict together = stepped(&world, losses[i]);
    for (const auto& [name, values] : stepped(nullptr, losses[i])) {
      EXPECT_MATCH(together.at(name), values, 1e-10) << name << " with loss " << i;
    }
  }
  EXPECT_ERROR(stepped(&world, [](auto& x, auto& /*y*/, auto*) { return sum(x); }), "batch_sum");
  const auto uneven = [&](const Tensor& x, const Tensor& y, const DataParallel* /*parallel*/) {
    return world.rank() == 0 ? nn::cross_entropy(x, y) : mean(x);
  };
  EXPECT_ERROR(stepped(&world, uneven), "the ranks are at different steps");
}

TEST(OnEachRank, DISABLED_OneLeavesEarly) {
  World world;
  if (world.rank() != 1) trained(&world, 49);
}

TEST_F(Ranks, TwoAndThreeFollowOneProcessInFloat64) {
  for (const int count : {2, 3}) {
    const Outcome outcome = on_ranks(count, "FollowsOneProcess");
    EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
    EXPECT_THAT(outcome.out, HasSubstr("[  PASSED  ] 1 test"));
  }
}

TEST_F(Ranks, SumsWeightsIgnoredLabelsBatchNormAndDropoutAreTheWholeBatchs) {
  for (const int count : {2, 3}) {
    const Outcome outcome = on_ranks(count, "EveryLossFollowsOneProcess");
    EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
    EXPECT_THAT(outcome.out, HasSubstr("[  PASSED  ] 1 test"));
  }
}

TEST_F(Ranks, ALauncherThatThisMpiCannotFollowIsAnError) {
  const std::string train = " backtape-mnist train --data bars --epochs 1";
  for (const char* launcher : {"PMI_RANK=0 PMI_SIZE=4", "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4"}) {
    EXPECT_THAT(shell(launcher + train).err, HasSubstr("the launcher started 4 processes"));
  }
  EXPECT_EQ(shell("SLURM_PROCID=0 SLURM_NTASKS=4" + train).status, 0);  // a job's script
}

TEST_F(Ranks, NoCoreStaysIdleInSilence) {
  const int cores = platform::usable_cores();
  if (cores < 2) GTEST_SKIP() << "it needs two cores";
  const std::string train = " -n 1 backtape-mnist train --data bars --epochs 1";
  EXPECT_THAT(shell("env -u BACKTAPE_NUM_THREADS " + kMpirun + train).out,
              testing::AnyOf(HasSubstr(fmt::format("with {} threads", cores)), HasSubstr("stay idle")));
  EXPECT_THAT(shell(kMpirun + " --bind-to hwthread" + train).out, HasSubstr("stay idle; --bind-to none"));
}

TEST_F(Ranks, OneThatLeavesEarlyEndsTheJobWithAMessage) {
  const Outcome outcome = on_ranks(3, "OneLeavesEarly");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("rank 1 has left the job"));
}

TEST_F(Ranks, TheTrainerNeedsNoFlagAndResumesAfterARankIsKilled) {
  write_bars(folder, 17, 16);
  const std::string train =
      kMpirun + " --bind-to none -n 2 backtape-mnist train --data bars --recipe cnn --epochs 60 --log-every 1 --out ";
  EXPECT_GT(shell(train + "whole --json").json()["test_accuracy"], 0.95);
  const Outcome killed = shell("mkfifo pipe; " + train +
                               "killed >pipe & exec 3<pipe; grep -q -m1 '^step 20 ' <&3; "
                               "pkill -KILL -n -P $(pgrep -P $!); cat <&3; wait $!");
  EXPECT_EQ(killed.status, 128 + SIGKILL);
  EXPECT_THAT(shell(train + "killed --resume").out, HasSubstr("Resuming"));
  EXPECT_EQ(shell("cmp whole/model.safetensors killed/model.safetensors").status, 0);
}

}  // namespace
}  // namespace backtape::distributed
