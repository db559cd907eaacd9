// The workloads that use vmap and compile.

#include "benchmarks/workloads/simulations.h"

namespace workloads {
namespace {

using bt::Tensor;

Tensor usual_orbit(const Tensor& rates) { return orbit(rates, 500); }
Tensor usual_loss(const Tensor& rates) { return orbit_loss(rates, 500); }

/// Times a function of the rates, and checks it against central differences of the one that it differentiates.
void time_derivative(benchmark::State& state, const auto& derivative, Tensor (*of)(const Tensor&)) {
  const Tensor rates = usual_rates();
  Tensor found = (derivative(rates), derivative(rates));
  for ([[maybe_unused]] auto iteration : state) found = derivative(rates);
  bt::Tensors columns;
  for (const Tensor& step : bt::unbind(1e-6 * bt::eye(4, bt::kFloat64)))
    columns.push_back((of(rates + step) - of(rates - step)) / 2e-6);
  bt::require(bt::allclose(found, bt::stack(columns, -1), 1e-5, 1e-5), "it differs from finite differences");
}

void ode_gradient(benchmark::State& state) {
  static const auto gradient =
      bt::compile([](const Tensor& p) { return bt::value_and_grad(usual_loss, p).derivative; });
  time_derivative(state, gradient, usual_loss);
}

void ode_jacobian(benchmark::State& state) {
  static const auto jacobian = bt::compile([](const Tensor& p) { return bt::jacfwd(usual_orbit, p); });
  time_derivative(state, jacobian, usual_orbit);
}

bt::Tensors gradients_of(bt::nn::Sequential& model, const Tensor& image, const Tensor& label) {
  return bt::grad(bt::nn::cross_entropy(model(image), label), model.parameters());
}

bt::Tensors clipped_gradients_of(bt::nn::Sequential& model, const Tensor& image, const Tensor& label) {
  bt::Tensors gradients = gradients_of(model, image, label);
  Tensor squares = bt::zeros({});
  for (const Tensor& gradient : gradients) squares += bt::sum(bt::square(gradient));
  const Tensor scale = 1 / bt::maximum(bt::sqrt(squares), 1);
  for (Tensor& gradient : gradients) gradient = gradient * scale;
  return gradients;
}

bt::Tensors clipped_mean(bt::nn::Sequential& model, const Tensor& images, const Tensor& labels) {
  bt::Tensors gradients = bt::vmap(clipped_gradients_of)(model, images, labels);
  for (Tensor& each : gradients) each = bt::sum(each, 0) / images.size(0);
  return gradients;
}

/// The same with each example's gradients as a row, and a product for their mean.
bt::Tensors clipped_mean_of_rows(bt::nn::Sequential& model, const Tensor& images, const Tensor& labels) {
  bt::Tensors gradients = bt::vmap(gradients_of)(model, images, labels);
  Tensor squares = bt::zeros({});
  for (const Tensor& each : gradients) squares = squares + bt::sum(bt::square(each.flatten(1)), 1);
  const Tensor weights = 1 / (bt::maximum(bt::sqrt(squares), 1) * images.size(0));
  for (Tensor& each : gradients) each = bt::matmul(weights, each.flatten(1)).reshape(each.shape().without(0));
  return gradients;
}

template <auto kClippedMean>
void per_sample(benchmark::State& state) {
  constexpr int64_t kExamples = 100;
  bt::nn::Sequential model = mlp({784, 32, 16, 10});
  const Tensor images = digits().x[bt::Slice(0, kExamples)] / 255;
  const Tensor labels = digits().y[bt::Slice(0, kExamples)];
  const auto compiled = bt::compile(kClippedMean);
  bt::Tensors found = (compiled(model, images, labels), compiled(model, images, labels));
  for ([[maybe_unused]] auto iteration : state) found = compiled(model, images, labels);
  for (int64_t example = 0; example < kExamples; ++example) {
    const bt::Tensors own = gradients_of(model, images[example], labels[example]);
    double length = 0;
    for (const Tensor& gradient : own) length = std::hypot(length, bt::norm(gradient).item());
    for (size_t i = 0; i < own.size(); ++i) found[i] -= own[i] / (std::max(length, 1.0) * kExamples);
  }
  for (const Tensor& error : found)
    bt::require(bt::amax(bt::abs(error)).item() < 1e-6, "it differs from a loop over the examples");
}

const bool has_transforms = add("workload/ode_gradient", ode_gradient) && add("workload/ode_jacobian", ode_jacobian) &&
                            add("workload/per_sample", per_sample<clipped_mean_of_rows>) &&
                            add("model/per_sample_clipped_inside", per_sample<clipped_mean>);

}  // namespace
}  // namespace workloads
