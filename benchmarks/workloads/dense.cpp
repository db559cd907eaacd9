// The workloads of dense layers, and of single numbers.

#include "benchmarks/workloads/training.h"

namespace workloads {
namespace {

void time_digits(benchmark::State& state, bt::nn::Optimizer& optimizer, int64_t batch, auto& model) {
  bt::data::DataLoader loader = digit_loader(batch);
  time_training(state, optimizer, [&] {
    const auto [x, y] = loader.next();
    return bt::nn::cross_entropy(model(x), y);
  });
}

void classic_mlp(benchmark::State& state) {
  bt::nn::Sequential model = mlp({784, 32, 16, 10});
  bt::nn::SGD optimizer(model.parameters(), {.lr = 0.01});
  time_digits(state, optimizer, 100, model);
}

void classic_as_module(benchmark::State& state) {
  struct Mlp : bt::nn::Module {
    bt::nn::Linear& fc1 = add("fc1", bt::nn::Linear(784, 32));
    bt::nn::Linear& fc2 = add("fc2", bt::nn::Linear(32, 16));
    bt::nn::Linear& fc3 = add("fc3", bt::nn::Linear(16, 10));
    bt::Tensor operator()(const bt::Tensor& x) { return fc3(bt::relu(fc2(bt::relu(fc1(x))))); }
  } model;
  bt::nn::SGD optimizer(model.parameters(), {.lr = 0.01});
  time_digits(state, optimizer, 100, model);
}

void classic_as_tensors(benchmark::State& state) {
  bt::Tensors p;
  for (const auto& [in, out] : {std::pair(784, 32), {32, 16}, {16, 10}}) {
    p.push_back((bt::randn({in, out}) / std::sqrt(in)).requires_grad_());
    p.push_back(bt::zeros({out}).requires_grad_());
  }
  auto model = [&](const bt::Tensor& x) {
    return bt::matmul(bt::relu(bt::matmul(bt::relu(bt::matmul(x, p[0]) + p[1]), p[2]) + p[3]), p[4]) + p[5];
  };
  bt::nn::SGD optimizer(p, {.lr = 0.01});
  time_digits(state, optimizer, 100, model);
}

void wide_mlp(benchmark::State& state) {
  bt::nn::Sequential model = mlp({784, 512, 256, 10});
  bt::nn::Adam optimizer(model.parameters());
  time_digits(state, optimizer, 128, model);
}

void spiral(benchmark::State& state) {
  const bt::data::Batch points = bt::data::spiral();
  bt::nn::Sequential model = mlp({2, 24, 24, 7});
  bt::nn::Adam optimizer(model.parameters());
  time_training(state, optimizer, [&] { return bt::nn::cross_entropy(model(points.x), points.y); });
}

void predict_one(benchmark::State& state) {
  bt::nn::Sequential model = mlp({784, 32, 16, 10});
  const std::vector<bt::Tensor> rows = bt::split(digits().x[bt::Slice(0, 1000)] / 255, 1);
  const bt::NoGradGuard no_grad;
  size_t next = 0;
  for ([[maybe_unused]] auto iteration : state) benchmark::DoNotOptimize(model(rows[next++ % rows.size()]));
}

void scalar_chain(benchmark::State& state) {
  const bt::Tensor a = bt::tensor(1.01).requires_grad_();
  const bt::Tensor b = bt::tensor(0.001).requires_grad_();
  while (state.KeepRunningBatch(3000)) {
    bt::Tensor x = bt::tensor(0.5);
    for (int i = 0; i < 1000; ++i) x = bt::tanh(x * a + b);
    x.backward();
  }
  bt::require(a.grad().item() > 0, "the gradient is {}", a.grad().item());
}

const bool registered = add("workload/classic_mlp", classic_mlp) && add("model/classic_as_module", classic_as_module) &&
                        add("model/classic_as_tensors", classic_as_tensors) && add("workload/wide_mlp", wide_mlp) &&
                        add("workload/spiral", spiral) && add("workload/predict_one", predict_one) &&
                        add("workload/scalar_chain", scalar_chain);

}  // namespace
}  // namespace workloads
