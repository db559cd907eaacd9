// The steps of differentially private training (DP-SGD). Each example's gradient is clipped, so that none can move the
// model far, and noise is added to their sum. Real use also needs an account of the privacy spent, and secure random
// numbers.

#include <backtape/backtape.h>

namespace bt = backtape;

constexpr double kMostLength = 1;
constexpr double kNoise = 1;  // as a multiple of that

bt::Tensors clipped_gradients(bt::nn::Sequential& model, const bt::Tensor& x, const bt::Tensor& label) {
  bt::Tensors gradients = bt::grad(bt::nn::cross_entropy(model(x), label), model.parameters());
  bt::Tensor squares = bt::zeros({});
  for (const bt::Tensor& gradient : gradients) squares += bt::sum(bt::square(gradient));
  const bt::Tensor scale = kMostLength / bt::maximum(bt::sqrt(squares), kMostLength);
  for (bt::Tensor& gradient : gradients) gradient = gradient * scale;
  return gradients;
}

bt::Tensors private_gradients(bt::nn::Sequential& model, const bt::Tensor& x, const bt::Tensor& labels) {
  bt::Tensors gradients = bt::vmap(clipped_gradients)(model, x, labels);
  for (bt::Tensor& each : gradients)
    each = (bt::sum(each, 0) + kNoise * kMostLength * bt::randn_like(each[0])) / x.size(0);
  return gradients;
}

int main() {
  bt::manual_seed(0);
  const bt::Tensor points = bt::randn({6000, 2});
  const bt::Tensor labels = bt::clamp(1.2 * bt::norm(points, 2, 1), 0, 2).to(bt::kInt64);  // three rings
  bt::data::DataLoader loader(bt::data::Dataset(points, labels), {.batch = 250, .shuffle = true});
  bt::nn::Sequential model{bt::nn::Linear(2, 32), bt::nn::ReLU(), bt::nn::Linear(32, 32), bt::nn::ReLU(),
                           bt::nn::Linear(32, 3)};
  const bt::Tensors parameters = model.parameters();
  bt::nn::Adam optimizer(parameters, {.lr = 0.01});
  const auto compiled = bt::compile(private_gradients);

  double accuracy = 0;
  for (int epoch = 1; epoch <= 10; ++epoch) {
    for (const auto& [x, y] : loader) {
      const bt::Tensors gradients = compiled(model, x, y);
      for (size_t i = 0; i < parameters.size(); ++i) parameters[i].set_grad(gradients[i]);
      optimizer.step();
    }
    accuracy = bt::mean(bt::argmax(model(points), 1) == labels).item();
    fmt::print("epoch {:2}  accuracy {:.3f}\n", epoch, accuracy);
  }
  return accuracy > 0.9 ? 0 : 1;
}
