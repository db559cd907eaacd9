// These also run under the thread sanitizer.

#include <backtape/autograd/cpu/platform.h>
#include <backtape/autograd/cpu/threading_tuner.h>

#include <cfenv>
#include <future>
#include <thread>

#include "tests/support/support.h"

namespace backtape {
namespace {

nn::Sequential wide_model() { return nn::Sequential{nn::Linear(120, 90), nn::ReLU(), nn::Linear(90, 3)}; }

nn::StateDict train_own_model(std::uint64_t seed) {
  manual_seed(seed);
  nn::Sequential model = wide_model();
  nn::Adam optimizer(model.parameters());
  const auto [pictures, labels] = bars(400, 1);
  data::DataLoader loader(data::Dataset(pictures.flatten(1), labels, {.scale = 1.0 / 255}),
                          {.batch = 150, .shuffle = true});
  nn::train(model, optimizer, loader,
            [&](const data::Batch& batch) { return nn::cross_entropy(model(batch.x), batch.y); }, {.epochs = 2});
  return model.state_dict();
}

TEST(Threads, TheirNumberChangesNoBitOfATrainedModel) {
  const Threads one(1);
  const nn::StateDict alone = train_own_model(0);
  for (const int count : {2, 5}) {
    const Threads many(count);
    EXPECT_TRUE(identical(train_own_model(0), alone));
  }
}

TEST(Threads, EachTrainsItsOwnModel) {
  std::vector<std::future<nn::StateDict>> results;
  for (int seed = 0; seed < 3; ++seed) results.push_back(std::async(std::launch::async, train_own_model, seed));
  for (int seed = 0; seed < 3; ++seed) EXPECT_TRUE(identical(results[seed].get(), train_own_model(seed)));
}

TEST(Threads, AllPredictWithOneModelEvenWhileRecording) {
  nn::Sequential model = wide_model();
  const Tensor x = rand({40, 120});
  const Tensor expected = model(x);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 50; ++i) EXPECT_TRUE(identical(model(x), expected));
    });
  }
}

TEST(Threads, OneTrainsAndPublishesSnapshotsWhileFourPredict) {
  manual_seed(0);
  nn::Sequential model{nn::Linear(120, 30), nn::BatchNorm1d(30), nn::ReLU(), nn::Dropout(0.1), nn::Linear(30, 3)};
  const data::Batch all = bars(64, 1);
  const Tensor x = all.x.flatten(1) / 255;
  std::mutex mutex;
  std::shared_ptr<nn::Sequential> published;
  const auto publish = [&] {
    auto snapshot = std::make_shared<nn::Sequential>(model.clone());
    snapshot->eval();
    const std::lock_guard lock(mutex);
    published.swap(snapshot);
  };
  const auto accuracy = [&] {
    const auto snapshot = (std::lock_guard(mutex), published);
    const NoGradGuard no_grad;
    return mean(argmax((*snapshot)(x), 1) == all.y).item();
  };
  publish();

  // A block counts for the thread that takes it and against the one that frees it, so the counts add up.
  std::atomic<bool> done = false;
  std::vector<std::future<int64_t>> servers(4);
  for (auto& server : servers) {
    server = std::async(std::launch::async, [&] {
      while (!done) accuracy();
      return memory_allocated();
    });
  }
  nn::Adam optimizer(model.parameters(), {.lr = 0.01});
  int64_t early = 0;
  for (int step = 0; step < 200; ++step) {
    nn::cross_entropy(model(x), all.y).backward();
    optimizer.step();
    optimizer.zero_grad();
    if (step == 0) early = memory_allocated();
    publish();
  }
  done = true;
  int64_t late = memory_allocated();
  for (auto& server : servers) late += server.get();
  EXPECT_EQ(late, early);
  EXPECT_EQ(accuracy(), 1);
}

TEST(Threads, AResultCanBeHandedOn) {
  const Tensor x = leaf(2.0);
  const Tensor far = std::async(std::launch::async, [&] {
                       Tensor y = x;
                       for (int i = 0; i < 100; ++i) y = y + x;
                       return y;
                     }).get();
  (far * x).backward();
  EXPECT_EQ(x.grad().item(), 404);
}

TEST(Threads, MiddlingOpsAreSharedOnlyWhileThatIsFaster) {
  static kernels::ThreadingTuner::Clock::time_point pretended;
  kernels::ThreadingTuner tuner;
  const auto pretend = [] { return pretended; };
  // One op takes 100 microseconds alone.
  const auto share_of_shared = [&](int shared_microseconds) {
    int shared = 0;
    for (int op = 0; op < 40000; ++op) {
      const bool shares = tuner.shares(&tuner, 100'000, pretend);
      pretended += std::chrono::microseconds(shares ? shared_microseconds : 100);
      shared += shares ? 1 : 0;
    }
    return shared / 40000.0;
  };
  EXPECT_GT(share_of_shared(60), 0.9);
  EXPECT_LT(share_of_shared(140), 0.1);
  EXPECT_TRUE(tuner.shares(&tuner, 10'000'000, pretend));
  EXPECT_GT(share_of_shared(60), 0.9);
}

TEST(Threads, WorkersRoundAsTheirCallerDoes) {
  const Tensor x = ones({1 << 22});
  const Threads three(3);
  for (const int mode : {FE_TONEAREST, FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    for (int i = 0; i < 5; ++i) EXPECT_EQ(mean(x + 1e-9 > 1).item(), mode == FE_UPWARD ? 1 : 0);
  }
}

TEST(Threads, NumberedStreamsDoNotDependOnWhoDrawsFirst) {
  const auto draw = [](int64_t stream) {
    return std::async(std::launch::async, [=] { return manual_seed(7, stream), rand({3}); }).get();
  };
  manual_seed(7);
  const Tensor first = draw(1);
  EXPECT_FALSE(equal(draw(2), first));
  EXPECT_TRUE(identical(draw(1), first));
  EXPECT_TRUE(identical(draw(0), rand({3})));
}

TEST(Threads, ManyMayCallOneCompiledFunction) {
  nn::Sequential model(nn::Linear(3, 40), nn::Tanh(), nn::Dropout(0.3));
  const auto function = [](nn::Sequential& net, const Tensor& x) { return sum(square(net(x)) * sin(x[0][0])); };
  const auto compiled = compile(function);
  std::vector<std::future<void>> threads(4);
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      for (int round = 0; round < 120; ++round) {
        // More shapes than the function keeps programs for.
        const Tensor x = randn({1 + round / 3, 3}).requires_grad_();
        const auto slope = [&](const auto& run) {
          return manual_seed(round, 1), grad(run(model, x), x, {.create_graph = round % 2 == 0});
        };
        EXPECT_MATCH(slope(compiled), slope(function), 1e-4);
      }
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

TEST(Threads, EveryShareRunsOnceOnAnyNumber) {
  for (const int count : {2, 5, 13}) {
    const Threads many(count);
    std::vector<int> visits(1000);
    for (int round = 0; round < 20; ++round) {
      parallel_for(1000, 1 << 30, [&](int64_t begin, int64_t end) {
        std::for_each(&visits[begin], visits.data() + end, [](int& one) { ++one; });
      });
    }
    EXPECT_THAT(visits, testing::Each(20));
  }
}

TEST(Threads, TheQuotaOfEveryControlGroupAboveCounts) {
  const TempFolder folder;
  folder.write("cpu/jobs/cpu.cfs_quota_us", "250000");
  folder.write("cpu/jobs/cpu.cfs_period_us", "100000");
  folder.write("cpu/jobs/7/cpu.cfs_quota_us", "-1");
  folder.write("cpu/jobs/7/cpu.cfs_period_us", "100000");
  folder.write("pods/cpu.max", "max 100000");
  folder.write("pods/a/cpu.max", "500000 100000");
  const auto cores_for = [&](const char* memberships) {
    return platform::cores_by_quota(folder.path, folder.write("own", memberships));
  };
  EXPECT_EQ(cores_for("5:cpuset:/\n4:cpu,cpuacct:/jobs/7\n"), 3);
  EXPECT_EQ(cores_for("0::/pods/a/b\n"), 5);
  EXPECT_EQ(cores_for("5:cpuset:/jobs\n0::/pods\n"), HUGE_VAL);
}

TEST(Threads, GradModeIsPerThread) {
  const NoGradGuard guard;
  EXPECT_TRUE(std::async(std::launch::async, is_grad_enabled).get());
}

TEST(Threads, AnExceptionInAWorkerReachesTheCaller) {
  const Threads three(3);
  EXPECT_ERROR(parallel_for(3, 1 << 30, [](int64_t begin, int64_t) { require(begin == 0, "planted"); }), "planted");
  EXPECT_EQ(sum(ones({1000000})).item(), 1e6);
  EXPECT_ERROR(set_num_threads(0), "set_num_threads");
}

}  // namespace
}  // namespace backtape
