#pragma once

#include <backtape/autograd/transforms/functional.h>

namespace backtape {

/// An entry passes if it is within atol + rtol · |numeric|.
struct GradcheckOptions {
  double eps = 1e-6;  ///< The step of the central differences.
  double atol = 1e-5;
  double rtol = 1e-3;
};

/// The entry of the Jacobian that is furthest from its central difference. True if even that one is close.
struct [[nodiscard]] GradcheckReport {
  bool passed = true;
  std::size_t input = 0;
  Shape input_element;
  Shape output_element;
  double analytic = 0;  ///< NaN for a rule that cannot be differentiated again.
  double numeric = 0;

  explicit operator bool() const { return passed; }
};

/// The verdict and the worst entry, in one line.
std::string to_string(const GradcheckReport& report);

/// Checks the gradients by those inputs that require them, on float64 copies.
GradcheckReport gradcheck(const TensorFunction& function, const Tensors& inputs, GradcheckOptions options = {});

/// Checks second derivatives. The report's output is the gradients, flattened and joined; its last
/// input, after the function's own, is the upstream gradient.
GradcheckReport gradgradcheck(const TensorFunction& function, const Tensors& inputs, GradcheckOptions options = {});

}  // namespace backtape

template <>
struct fmt::formatter<backtape::GradcheckReport> : backtape::detail::ToStringFormatter {};
