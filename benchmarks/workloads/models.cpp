// Models that the kernels were not designed around. peers/models.py has the same in PyTorch.

#include "benchmarks/workloads/training.h"

namespace workloads {
namespace {

namespace nn = bt::nn;
using bt::Tensor;

void time_adam(benchmark::State& state, const nn::Module& model, const std::function<Tensor()>& loss) {
  nn::Adam optimizer(model.parameters(), {.lr = 1e-4});
  time_training(state, optimizer, loss);
}

void classify(benchmark::State& state, nn::Sequential model, const Tensor& x) {
  if (x.dtype() == bt::kFloat64) model.to(bt::kFloat64);
  const Tensor y = bt::randint(0, 10, {x.size(0)});
  time_adam(state, model, [&] { return nn::cross_entropy(model(x), y); });
}

nn::Sequential conv(int64_t inputs, int64_t outputs, int64_t kernel, int64_t stride = 1, int64_t groups = 1) {
  return nn::Sequential{
      nn::Conv2d(inputs, outputs, kernel, {.stride = stride, .padding = kernel / 2, .groups = groups, .bias = false}),
      nn::BatchNorm2d(outputs)};
}

struct Residual : nn::Module {
  Residual(int64_t inputs, int64_t outputs, int64_t stride)
      : body(add("body", nn::Sequential{conv(inputs, outputs, 3, stride), nn::ReLU(), conv(outputs, outputs, 3)})),
        shortcut(add("shortcut", stride == 1 ? nn::Sequential() : conv(inputs, outputs, 1, stride))) {}
  Tensor forward(const Tensor& x) { return bt::relu(body(x) + shortcut(x)); }

  nn::Sequential& body;
  nn::Sequential& shortcut;
};

struct Pooled : nn::Module {
  explicit Pooled(const bt::Axes& over) : axes(over) {}
  Tensor forward(const Tensor& x) const { return bt::mean(x, axes); }

  bt::Axes axes;
};

struct LastStep : nn::Module {
  Tensor forward(const Tensor& x) { return lstm(x).output[{bt::Slice(), -1}]; }

  nn::LSTM& lstm = add("lstm", nn::LSTM(28, 96, {.batch_first = true}));
};

void residual_cnn(benchmark::State& state) {
  classify(state,
           nn::Sequential{conv(3, 16, 3), nn::ReLU(), Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2),
                          Pooled({2, 3}), nn::Linear(64, 10)},
           bt::randn({32, 3, 32, 32}));
}

void depthwise(benchmark::State& state) {
  classify(state,
           nn::Sequential{conv(3, 32, 3, 2), nn::ReLU(), conv(32, 32, 3, 1, 32), nn::ReLU(), conv(32, 64, 1),
                          nn::ReLU(), conv(64, 64, 3, 2, 64), nn::ReLU(), conv(64, 128, 1), nn::ReLU(), Pooled({2, 3}),
                          nn::Linear(128, 10)},
           bt::randn({32, 3, 32, 32}));
}

void hand_loss(benchmark::State& state) {
  nn::Sequential model = mlp<nn::Tanh>({20, 64, 100});
  const Tensor x = bt::randn({256, 20});
  const Tensor y = bt::randn({256, 50});
  time_adam(state, model, [&] {
    const bt::Tensors halves = bt::chunk(model(x), 2, 1);
    const Tensor spread = bt::softplus(halves[1]) + 0.01;
    return bt::mean(bt::log(spread) + 0.5 * bt::square((y - halves[0]) / spread) + 0.1 * bt::abs(halves[0]));
  });
}

void physics(benchmark::State& state) {
  nn::Sequential model = mlp<nn::Tanh>({1, 40, 40, 40, 1});
  const Tensor points = bt::rand({200, 1});
  time_adam(state, model, [&] {
    const Tensor t = points.detach().requires_grad_();
    const Tensor u = model(t);
    const Tensor velocity = bt::grad(bt::sum(u), t, {.create_graph = true});
    return bt::mean(bt::square(bt::grad(bt::sum(velocity), t, {.create_graph = true}) + u - bt::sin(t)));
  });
}

const bool models_registered =
    add("model/odd_widths",
        [](auto& state) { classify(state, mlp<nn::GELU>({301, 37, 301, 10}), bt::randn({50, 301})); }) &&
    add("model/batch_1", [](auto& state) { classify(state, mlp({100, 64, 64, 10}), bt::randn({1, 100})); }) &&
    add("model/batch_7",
        [](auto& state) { classify(state, mlp<nn::Tanh>({200, 301, 37, 10}), bt::randn({7, 200})); }) &&
    add("model/batch_2048",
        [](auto& state) { classify(state, mlp<nn::GELU>({64, 128, 128, 10}), bt::randn({2048, 64})); }) &&
    add("model/float64",
        [](auto& state) { classify(state, mlp<nn::Tanh>({100, 128, 64, 10}), bt::randn({128, 100}, bt::kFloat64)); }) &&
    add("model/residual_cnn", residual_cnn) && add("model/depthwise", depthwise) &&
    add("model/small_lstm",
        [](auto& state) {
          classify(state, nn::Sequential{LastStep(), nn::Linear(96, 10)}, bt::randn({32, 28, 28}));
        }) &&
    add("model/hand_loss", hand_loss) && add("model/physics", physics) && add("model/embedding", [](auto& state) {
      classify(state, nn::Sequential{nn::Embedding(50000, 64), Pooled(1), nn::Linear(64, 10)},
               bt::randint(0, 50000, {256, 20}));
    });

}  // namespace
}  // namespace workloads
