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

void time_training(benchmark::State& state, bt::nn::Optimizer& optimizer, const std::function<bt::Tensor()>& loss) {
  const auto step = [&] {
    optimizer.zero_grad();
    const bt::Tensor value = loss();
    value.backward();
    optimizer.step();
    return value.item();
  };
  // Means over several batches, since one batch's loss is noisy. They also warm the step up.
  const auto mean_loss = [&] {
    constexpr int kSteps = 20;
    double total = 0;
    for (int i = 0; i < kSteps; ++i) total += step();
    return total / kSteps;
  };
  const double before = mean_loss();
  for ([[maybe_unused]] auto iteration : state) step();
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
