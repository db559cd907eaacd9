#include "benchmarks/workloads/training.h"

#include <cstdlib>

namespace workloads {

const bt::data::Batch& digits() {
  static const bt::data::Batch all = [] {
    const char* folder = std::getenv("MNIST_DIR");
    const auto train = bt::data::read_dataset(folder != nullptr ? folder : "/usr/share/datasets/fashion-mnist").train;
    return bt::data::Batch{train.inputs.flatten(1), train.labels.indices};
  }();
  return all;
}

bt::data::DataLoader digit_loader(int64_t batch, const bt::Shape& image) {
  const bt::data::Dataset dataset(digits().x.reshape(image.inserted(0, -1)), digits().y, {.scale = 1.0 / 255});
  return bt::data::DataLoader(dataset, {.batch = batch, .shuffle = true, .drop_last = true});
}

std::vector<int>& simulated_threads() {
  static std::vector<int> counts;
  return counts;
}

namespace {

/// Prints the quickest of a few steps on each number of simulated threads.
void report_scaling(const std::function<void()>& step) {
  const auto quickest = [&](int threads) {
    std::pair<double, std::string> best = {HUGE_VAL, ""};
    for (int round = 0; round < 4; ++round) {
      const bt::Profiler profiler({.threads = threads});
      step();
      const double seconds = profiler.critical_seconds();
      if (seconds < best.first) best = {seconds, profiler.table()};
    }
    return best;
  };
  const double alone = quickest(1).first;
  for (const int threads : simulated_threads()) {
    const auto [seconds, table] = quickest(threads);
    fmt::print("{}That is {:.1f} times as fast as one thread.\n\n", table, alone / seconds);
  }
}

}  // namespace

void time_training(benchmark::State& state, bt::nn::Optimizer& optimizer, const std::function<bt::Tensor()>& loss,
                   int warm_steps) {
  const auto step = [&] {
    optimizer.zero_grad();
    const bt::Tensor value = loss();
    value.backward();
    optimizer.step();
    return value.item();
  };
  // Means over several batches, since one batch's loss is noisy. They also warm the step up.
  const auto mean_loss = [&] {
    double total = 0;
    for (int i = 0; i < warm_steps; ++i) total += step();
    return total / warm_steps;
  };
  const double before = mean_loss();
  for ([[maybe_unused]] auto iteration : state) step();
  if (!simulated_threads().empty()) report_scaling(step);
  const double after = mean_loss();
  bt::require(after < before, "the loss went from {} to {}", before, after);
}

bool add(const std::string& name, const std::function<void(benchmark::State&)>& run) {
  const auto guarded = [run](benchmark::State& state) {
    try {
      bt::manual_seed(0);
      run(state);
    } catch (const bt::Error& error) {
      state.SkipWithError(error.what());
    }
  };
  return benchmark::RegisterBenchmark(name.c_str(), guarded)->UseRealTime()->Unit(benchmark::kMicrosecond) != nullptr;
}

}  // namespace workloads
