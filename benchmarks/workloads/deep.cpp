// The workloads of convolution and attention.

#include "apps/examples/transformer.h"
#include "benchmarks/workloads/training.h"

namespace workloads {
namespace {

void cnn(benchmark::State& state) {
  namespace nn = bt::nn;
  nn::Sequential model{nn::Conv2d(1, 16, 5), nn::ReLU(),       nn::MaxPool2d(2), nn::Conv2d(16, 32, 5),
                       nn::ReLU(),           nn::MaxPool2d(2), nn::Flatten(),    nn::Linear(512, 10)};
  nn::Adam optimizer(model.parameters());
  bt::data::DataLoader loader = digit_loader(64, {1, 28, 28});
  time_training(state, optimizer, [&] {
    const auto [x, y] = loader.next();
    return nn::cross_entropy(model(x), y);
  });
}

void transformer(benchmark::State& state) {
  Transformer model(65, 64, 64, 4, 2);
  bt::nn::Adam optimizer(model.parameters());
  const bt::Tensor text = bt::randint(0, 65, {16, 65});
  const bt::Tensor x = text[{bt::Slice(), bt::Slice(0, -1)}].contiguous();
  const bt::Tensor y = text[{bt::Slice(), bt::Slice(1)}].flatten();
  time_training(state, optimizer, [&] { return bt::nn::cross_entropy(model(x), y); });
}

const bool deep_registered = add("workload/cnn", cnn) && add("workload/transformer", transformer);

}  // namespace
}  // namespace workloads
