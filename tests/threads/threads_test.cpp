// These also run under the thread sanitizer.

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
  data::DataLoader loader(data::Dataset(pictures.flatten(1), labels, {.scale = 1.0 / 255}), {.batch = 150, .shuffle = true});
  nn::train(model, optimizer, loader, [&](const data::Batch& batch) { return nn::cross_entropy(model(batch.x), batch.y); }, {.epochs = 2});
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

TEST(Threads, GradModeIsPerThread) {
  const NoGradGuard guard;
  EXPECT_TRUE(std::async(std::launch::async, is_grad_enabled).get());
}

TEST(Threads, AnExceptionInAWorkerReachesTheCaller) {
  const Threads three(3);
  EXPECT_ERROR(kernels::parallel_for(3, 1 << 30, [](int64_t begin, int64_t) { require(begin == 0, "planted"); }), "planted");
  EXPECT_EQ(sum(ones({1000000})).item(), 1e6);
  EXPECT_ERROR(set_num_threads(0), "set_num_threads");
}

}  // namespace
}  // namespace backtape
