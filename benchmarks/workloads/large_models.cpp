// Models of real size that the kernels were not tuned for. peers/models.py has the same in PyTorch.

#include "apps/examples/transformer.h"
#include "apps/examples/unet.h"
#include "benchmarks/workloads/training.h"

namespace workloads {
namespace {

void time_large(benchmark::State& state, bt::nn::Sequential model, const bt::Shape& input) {
  const bt::Tensor x = bt::randn(input);
  const bt::Tensor y = bt::randint(0, 10, {x.size(0)});
  bt::nn::Adam optimizer(model.parameters(), {.lr = 1e-4});
  time_training(state, optimizer, [&] { return bt::nn::cross_entropy(model(x), y); }, 3);
}

bt::nn::Sequential unit(int64_t in, int64_t out, int64_t kernel, int64_t stride = 1, int64_t groups = 1) {
  return bt::nn::Sequential(
      bt::nn::Conv2d(in, out, kernel, {.stride = stride, .padding = kernel / 2, .groups = groups, .bias = false}),
      bt::nn::BatchNorm2d(out), bt::nn::ReLU());
}

void vgg(benchmark::State& state) {
  bt::nn::Sequential model;
  for (int64_t in = 3; const int64_t out : {48, 96, 192, 384})
    model.append(bt::nn::Sequential(unit(std::exchange(in, out), out, 3), unit(out, out, 3), bt::nn::MaxPool2d(2)));
  model.append(bt::nn::Sequential(bt::nn::Flatten(), bt::nn::Linear(int64_t{384} * 3 * 3, 10)));
  time_large(state, std::move(model), {24, 3, 56, 56});
}

void mobile_net(benchmark::State& state) {
  bt::nn::Sequential model(unit(3, 32, 3, 2));
  for (int64_t in = 32; const int64_t out : {64, 128, 128, 256, 256, 512, 512, 512}) {
    model.append(bt::nn::Sequential(unit(in, in, 3, out > std::max<int64_t>(in, 64) ? 2 : 1, in), unit(in, out, 1)));
    in = out;
  }
  model.append(bt::nn::Sequential([](const bt::Tensor& x) { return bt::mean(x, {2, 3}); }, bt::nn::Linear(512, 10)));
  time_large(state, std::move(model), {32, 3, 96, 96});
}

void vision_transformer(benchmark::State& state) {
  bt::nn::Sequential model(bt::nn::Conv2d(3, 192, 8, {.stride = 8}),
                           [](const bt::Tensor& x) { return x.flatten(2).mT(); });
  for (int block = 0; block < 6; ++block) model.append(Block(192, 3, false));
  model.append(bt::nn::Sequential([](const bt::Tensor& x) { return bt::mean(x, 1); }, bt::nn::LayerNorm(192),
                                  bt::nn::Linear(192, 10)));
  time_large(state, std::move(model), {24, 3, 80, 80});
}

void gru(benchmark::State& state) {
  struct Reader : bt::nn::Module {
    bt::Tensor forward(const bt::Tensor& x) { return layers(x).output[{bt::Slice(), -1}]; }
    bt::nn::GRU& layers = add("layers", bt::nn::GRU(120, 400, {.num_layers = 2, .batch_first = true}));
  };
  time_large(state, bt::nn::Sequential(Reader(), bt::nn::Linear(400, 10)), {48, 50, 120});
}

void unet(benchmark::State& state) {
  UNet model(3, 32, 3);
  const bt::Tensor clean = bt::rand({8, 3, 64, 64});
  const bt::Tensor noisy = clean + 0.3 * bt::randn_like(clean);
  bt::nn::Adam optimizer(model.parameters(), {.lr = 1e-4});
  time_training(state, optimizer, [&] { return bt::nn::mse_loss(model(noisy), clean); }, 3);
}

const bool has_large_models =
    add("model/unet", unet) && add("model/vgg", vgg) && add("model/mobile_net", mobile_net) &&
    add("model/vit", vision_transformer) && add("model/gru", gru) &&
    add("model/mlp_2048", [](auto& state) { time_large(state, mlp({2048, 2048, 2048, 2048, 10}), {256, 2048}); });

}  // namespace
}  // namespace workloads
