#pragma once

// The textbook's layer gradients in plain Eigen. It shares no code with the tape that it checks.

#include <Eigen/Core>

#include <vector>

namespace backtape::mnist::analytic {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// Y = X W + b, followed by ReLU in all layers but the last.
struct Layer {
  Matrix weights;  // [in, out]
  Matrix bias;     // [1, out]
  /// The other side's output after ReLU. It decides the mask only where Y is within rounding of zero.
  Matrix other_output;
};

struct Gradients {
  Matrix weights;
  Matrix bias;
  Matrix input;
};

/// The gradients of the mean softmax cross-entropy. `rounding` is the other side's machine epsilon.
std::vector<Gradients> gradients(const std::vector<Layer>& layers, const Matrix& inputs,
                                 const std::vector<std::int64_t>& labels, double rounding);

}  // namespace backtape::mnist::analytic
