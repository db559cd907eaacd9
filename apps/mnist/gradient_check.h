#pragma once

// Holds the tape's gradients against the analytic ones, and against central differences.

#include "apps/mnist/classifier.h"

namespace backtape::mnist {

/// ‖tape − reference‖ / ‖reference‖ for one gradient. It is infinite if the reference is all zero.
struct Comparison {
  std::string gradient;  // "fc1 ∇W"
  std::optional<double> float64{};
  std::optional<double> float32{};
  std::optional<double> differences{};

  bool passes() const;
};

inline constexpr double kFloat64Limit = 1e-10;
inline constexpr double kFloat32Limit = 1e-4;
inline constexpr double kDifferencesLimit = 1e-4;

/// A row for each gradient. The analytic reference covers networks of Linear and ReLU layers, and
/// central differences cover the parameters of any.
std::vector<Comparison> check_gradients(const Classifier& classifier, const data::Batch& batch);

/// "3.1e-07", or "-" for nothing.
std::string error_text(std::optional<double> error);

}  // namespace backtape::mnist
