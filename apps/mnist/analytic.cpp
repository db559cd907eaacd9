#include "apps/mnist/analytic.h"

namespace backtape::mnist::analytic {
namespace {

/// (ŷ − y) / p.
Matrix loss_gradient(const Matrix& logits, const std::vector<std::int64_t>& labels) {
  Matrix gradient = (logits.colwise() - logits.rowwise().maxCoeff()).array().exp();
  for (Eigen::Index row = 0; row < logits.rows(); ++row) {
    gradient.row(row) /= gradient.row(row).sum();
    // ŷ − 1 is minus the sum of the others, which does not cancel when ŷ is close to 1.
    gradient(row, labels[row]) = 0;
    gradient(row, labels[row]) = -gradient.row(row).sum();
  }
  return gradient / static_cast<double>(logits.rows());
}

}  // namespace

std::vector<Gradients> gradients(const std::vector<Layer>& layers, const Matrix& inputs,
                                 const std::vector<std::int64_t>& labels, double rounding) {
  std::vector<Matrix> x = {inputs};
  std::vector<Matrix> masks;
  Matrix y;
  for (const Layer& layer : layers) {
    y = (x.back() * layer.weights).rowwise() + layer.bias.row(0);
    if (&layer == &layers.back()) break;
    const Matrix noise =
        16 * rounding * ((x.back().cwiseAbs() * layer.weights.cwiseAbs()).rowwise() + layer.bias.row(0).cwiseAbs());
    const Matrix deciding = (y.array().abs() < noise.array()).select(layer.other_output, y);
    masks.emplace_back((deciding.array() > 0).cast<double>());
    x.emplace_back(y.cwiseMax(0));
  }
  std::vector<Gradients> result(layers.size());
  Matrix dy = loss_gradient(y, labels);
  for (size_t i = layers.size(); i-- > 0;) {
    result[i] = {x[i].transpose() * dy, dy.colwise().sum(), dy * layers[i].weights.transpose()};
    if (i > 0) dy = result[i].input.cwiseProduct(masks[i - 1]);
  }
  return result;
}

}  // namespace backtape::mnist::analytic
