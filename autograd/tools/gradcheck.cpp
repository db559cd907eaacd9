#include <backtape/autograd/backward.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/tools/gradcheck.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

Shape coordinates(int64_t index, Shape shape) {
  for (int64_t axis = shape.size() - 1; axis >= 0; --axis) index /= std::exchange(shape[axis], index % shape[axis]);
  return shape;
}

Tensors in_float64(const Tensors& inputs) {
  require(std::ranges::any_of(inputs, &Tensor::requires_grad), "gradcheck: no input requires a gradient");
  Tensors copies;
  for (const Tensor& input : inputs) {
    const Tensor copy = input.detach().to(is_floating(input.dtype()) ? kFloat64 : input.dtype()).clone();
    copies.push_back(copy.requires_grad_(input.requires_grad()));
  }
  return copies;
}

}  // namespace

std::string to_string(const GradcheckReport& report) {
  return fmt::format(
      "gradcheck {}; the worst is output element {} by element {} of input {}: analytic {:.9g}, numeric "
      "{:.9g}",
      report.passed ? "passed" : "FAILED", report.output_element, report.input_element, report.input, report.analytic,
      report.numeric);
}

GradcheckReport gradcheck(const TensorFunction& function, const Tensors& inputs, GradcheckOptions options) {
  const GradModeGuard recording(true);
  const Tensors point = in_float64(inputs);
  const Shape shape = function(point).shape();
  GradcheckReport report;
  double worst = -1;
  for (size_t i = 0; i < point.size(); ++i) {
    if (!point[i].requires_grad()) continue;
    const auto of_input = [&](const Tensor& x) {
      Tensors moved = point;
      moved[i] = x;
      return function(moved);
    };
    const std::vector<double> analytic = [&] {
      const NoGradGuard plain_result;
      try {
        // Between vectors, the Jacobian's axes are never too many.
        const auto flat = [&](const Tensor& x) { return of_input(x.reshape(point[i].shape())).flatten(); };
        return jacobian(flat, point[i].flatten()).to_vector<double>();
      } catch (const DerivativeError&) {
        return std::vector<double>(shape.numel() * point[i].numel(), NAN);
      }
    }();
    const int64_t count = point[i].numel();
    for (int64_t element = 0; element < count; ++element) {
      const Tensor step = (arange(count) == element).to(kFloat64).reshape(point[i].shape()) * options.eps;
      const auto numeric =
          ((of_input(point[i] + step) - of_input(point[i] - step)) / (2 * options.eps)).to_vector<double>();
      for (int64_t output = 0; output < std::ssize(numeric); ++output) {
        const double found = analytic[output * count + element];
        const double error =
            std::abs(found - numeric[output]) / (options.atol + options.rtol * std::abs(numeric[output]));
        if (error <= worst || std::isnan(worst)) continue;
        worst = error;
        report = {error <= 1,     i, coordinates(element, point[i].shape()), coordinates(output, shape), found,
                  numeric[output]};
      }
    }
  }
  return report;
}

GradcheckReport gradgradcheck(const TensorFunction& function, const Tensors& inputs, GradcheckOptions options) {
  const GradModeGuard recording(true);
  Tensors point = in_float64(inputs);
  Generator generator(0);
  point.push_back(randn(function(point).shape(), kFloat64, generator).requires_grad_());
  const auto gradients = [&](const Tensors& all) {
    const Tensors own(all.begin(), all.end() - 1);
    Tensors wanted;
    std::ranges::copy_if(own, std::back_inserter(wanted), &Tensor::requires_grad);
    Tensors found = grad({function(own)}, wanted, {all.back()}, {.create_graph = true, .allow_unused = true});
    for (Tensor& gradient : found) gradient = gradient.flatten();
    return cat(found);
  };
  return gradcheck(gradients, point, options);
}

}  // namespace backtape
