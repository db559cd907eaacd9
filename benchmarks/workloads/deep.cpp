// The workloads of convolution, attention and recurrence.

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

void time_transformer(benchmark::State& state, int64_t width, int64_t heads, int64_t depth, int64_t context,
                      int64_t batch, int warm_steps) {
  Transformer model(65, context, width, heads, depth);
  bt::nn::Adam optimizer(model.parameters());
  const bt::Tensor text = bt::randint(0, 65, {batch, context + 1});
  const bt::Tensor x = text[{bt::Slice(), bt::Slice(0, -1)}].contiguous();
  const bt::Tensor y = text[{bt::Slice(), bt::Slice(1)}].flatten();
  time_training(state, optimizer, [&] { return bt::nn::cross_entropy(model(x), y); }, warm_steps);
}

void transformer(benchmark::State& state) { time_transformer(state, 64, 4, 2, 64, 16, 20); }
void gpt(benchmark::State& state) { time_transformer(state, 384, 6, 6, 256, 8, 3); }

bt::nn::Sequential normalized_convolution(int64_t in, int64_t out, int64_t size, int64_t stride) {
  return bt::nn::Sequential{bt::nn::Conv2d(in, out, size, {.stride = stride, .padding = size / 2, .bias = false}),
                            bt::nn::BatchNorm2d(out)};
}

struct ResidualBlock : bt::nn::Layer<ResidualBlock> {
  ResidualBlock(int64_t in, int64_t out)
      : Layer(in, out),
        body(add("body", bt::nn::Sequential(normalized_convolution(in, out, 3, out / in), bt::nn::ReLU(),
                                            normalized_convolution(out, out, 3, 1)))),
        skip(add("skip", in == out ? bt::nn::Sequential() : normalized_convolution(in, out, 1, out / in))) {}
  bt::Tensor forward(const bt::Tensor& x) { return bt::relu(body(x) + skip(x)); }

  bt::nn::Sequential& body;
  bt::nn::Sequential& skip;
};

void resnet(benchmark::State& state) {
  bt::nn::Sequential model(normalized_convolution(3, 64, 3, 1), bt::nn::ReLU());
  for (int64_t in = 64; const int64_t out : {64, 64, 128, 128, 256, 256, 512, 512})
    model.append(ResidualBlock(std::exchange(in, out), out));
  model.append(bt::nn::Sequential(bt::nn::AvgPool2d(4), bt::nn::Flatten(), bt::nn::Linear(512, 10)));
  bt::nn::Adam optimizer(model.parameters());
  const bt::Tensor x = bt::randn({64, 3, 32, 32});
  const bt::Tensor y = bt::randint(0, 10, {64});
  time_training(state, optimizer, [&] { return bt::nn::cross_entropy(model(x), y); }, 3);
}

void lstm_tagger(benchmark::State& state) {
  struct Tagger : bt::nn::Module {
    bt::nn::LSTM& lstm = add("lstm", bt::nn::LSTM(256, 512, {.num_layers = 2}));
    bt::nn::Linear& head = add("head", bt::nn::Linear(512, 10));
  } model;
  bt::nn::Adam optimizer(model.parameters());
  const bt::Tensor x = bt::randn({64, 32, 256});
  const bt::Tensor y = bt::randint(0, 10, {x.size(0) * x.size(1)});
  time_training(
      state, optimizer, [&] { return bt::nn::cross_entropy(model.head(model.lstm(x).output).flatten(0, 1), y); }, 3);
}

const bool deep_registered = add("workload/cnn", cnn) && add("workload/transformer", transformer) &&
                             add("workload/gpt", gpt) && add("workload/resnet", resnet) &&
                             add("workload/lstm", lstm_tagger);

}  // namespace
}  // namespace workloads
