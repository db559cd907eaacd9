#pragma once

// What the workloads share. They use the public API alone, as a user's program would.

#include <backtape/backtape.h>

#include <benchmark/benchmark.h>

namespace bt = backtape;

namespace workloads {

/// The training images as rows of bytes with their labels: MNIST from MNIST_DIR, or else Fashion-MNIST.
const bt::data::Batch& digits();

/// Shuffled batches of `digits()`, with pixels from 0 to 1, each image in the given shape.
bt::data::DataLoader digit_loader(int64_t batch, const bt::Shape& image = {784});

template <class Activation = bt::nn::ReLU>
bt::nn::Sequential mlp(const std::vector<int64_t>& widths) {
  bt::nn::Sequential model;
  for (size_t i = 1; i < widths.size(); ++i) {
    if (i > 1) model.append(Activation());
    model.append(bt::nn::Linear(widths[i - 1], widths[i]));
  }
  return model;
}

/// For each of these, `time_training` also prints the critical path.
std::vector<int>& simulated_threads();

/// Times steps of `loss()`, backward and an update, and fails unless the loss fell from `warm_steps` before to as many
/// after.
void time_training(benchmark::State& state, bt::nn::Optimizer& optimizer, const std::function<bt::Tensor()>& loss,
                   int warm_steps = 20);

/// Registers `name`, timed by the wall clock. An Error marks it as failed.
bool add(const std::string& name, const std::function<void(benchmark::State&)>& run);

}  // namespace workloads
