#include "apps/mnist/gradient_check.h"

#include <backtape/backtape.h>

#include <cfloat>

#include "apps/mnist/analytic.h"

namespace backtape::mnist {
namespace {

analytic::Matrix matrix_of(const Tensor& x) {
  const std::vector<double> values = x.to_vector<double>();
  return Eigen::Map<const analytic::Matrix>(values.data(), x.numel() / x.size(-1), x.size(-1));
}

double relative_error(const analytic::Matrix& found, const analytic::Matrix& reference) {
  const double error = (found - reference).norm() / reference.norm();
  return std::isnan(error) ? INFINITY : error;
}

/// The errors of ∇W, ∇b and ∇X, layer after layer.
std::vector<double> against_analytic(const nn::Sequential& original, const data::Batch& batch, DType type) {
  nn::Sequential network = original.clone();
  network.to(type);
  std::vector<Tensor> values = {batch.x.to(type).clone().requires_grad_()};
  for (int64_t i = 0; i < network.size(); ++i) {
    values.push_back(network.forward(values.back(), i));
    values.back().retain_grad();
  }
  nn::cross_entropy(values.back(), batch.y).backward();

  std::vector<analytic::Layer> layers;
  for (int64_t i = 0; i < network.size(); i += 2) {
    const auto& linear = network.at<nn::Linear>(i);
    layers.push_back({matrix_of(linear.weight).transpose(), matrix_of(linear.bias),
                      matrix_of(values[std::min(i + 2, network.size())])});
  }
  const double rounding = type == kFloat32 ? FLT_EPSILON : DBL_EPSILON;
  std::vector<double> errors;
  for (int64_t i = 0; const auto& reference :
                      analytic::gradients(layers, matrix_of(batch.x), batch.y.to_vector<int64_t>(), rounding)) {
    const auto& linear = network.at<nn::Linear>(i);
    errors.push_back(relative_error(matrix_of(linear.weight.grad()).transpose(), reference.weights));
    errors.push_back(relative_error(matrix_of(linear.bias.grad()), reference.bias));
    errors.push_back(relative_error(matrix_of(values[i].grad()), reference.input));
    i += 2;
  }
  return errors;
}

/// The error over a sample of a leaf's elements, the one with the largest gradient among them.
double against_differences(const Tensor& leaf, const std::function<double()>& loss) {
  constexpr int64_t kSamples = 8;
  const Tensor slopes = leaf.grad().flatten();
  const double largest = amax(abs(slopes)).item();
  Generator generator(1);
  analytic::Matrix found = analytic::Matrix::Zero(1, kSamples);
  analytic::Matrix reference = found;
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    const int64_t at = sample == 0 ? argmax(abs(slopes)).item<int64_t>() : generator.below(leaf.numel());
    Tensor element = leaf.detach();
    for (int64_t rest = at; element.dim() > 0; rest %= element.numel()) element = element[rest / element[0].numel()];
    const auto loss_at = [&, value = element.item()](double offset) {
      element.fill_(value + offset);
      const double moved = loss();
      element.fill_(value);
      return moved;
    };
    // Across a kink, two step sizes disagree.
    constexpr double kStep = 1e-5;
    const double wide = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
    const double narrow = (loss_at(kStep / 2) - loss_at(-kStep / 2)) / kStep;
    if (std::abs(wide - narrow) > kDifferencesLimit / 10 * largest) continue;
    found(sample) = slopes[at].item();
    reference(sample) = narrow;
  }
  return relative_error(found, reference);
}

std::map<std::string, double> against_differences(const nn::Sequential& original, const data::Batch& batch) {
  constexpr int64_t kRows = 4;
  nn::Sequential network = original.clone();
  network.to(kFloat64);
  network.eval();
  const Tensor x = batch.x[Slice(0, kRows)].to(kFloat64);
  // The least likely classes, as a trained model's loss on a few true labels is too flat to difference.
  const Tensor y = argmin(network(x), 1);
  nn::cross_entropy(network(x), y).backward();
  const NoGradGuard no_grad;
  std::map<std::string, double> errors;
  for (const auto& [name, parameter] : network.named_parameters()) {
    errors[name] = against_differences(parameter, [&] { return nn::cross_entropy(network(x), y).item(); });
  }
  return errors;
}

}  // namespace

bool Comparison::passes() const {
  return float64.value_or(0) < kFloat64Limit && float32.value_or(0) < kFloat32Limit &&
         differences.value_or(0) < kDifferencesLimit;
}

std::string error_text(std::optional<double> error) { return error ? fmt::format("{:.1e}", *error) : "-"; }

std::vector<Comparison> check_gradients(const Classifier& classifier, const data::Batch& batch) {
  const bool has_reference = classifier.blueprint.architecture == "mlp";
  const auto differences = against_differences(classifier.network, batch);
  std::vector<Comparison> rows;
  for (const auto& [name, parameter] : classifier.network.named_parameters()) {
    const std::string layer = name.substr(0, name.find('.'));
    const bool is_bias = name.ends_with(".bias");
    rows.push_back({.gradient = layer + (is_bias ? " ∇b" : " ∇W"), .differences = differences.at(name)});
    if (is_bias && has_reference) rows.push_back({layer + " ∇X"});
  }
  if (!has_reference) return rows;
  const std::vector<double> in_float64 = against_analytic(classifier.network, batch, kFloat64);
  const std::vector<double> in_float32 = against_analytic(classifier.network, batch, kFloat32);
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i].float64 = in_float64[i];
    rows[i].float32 = in_float32[i];
  }
  return rows;
}

}  // namespace backtape::mnist
