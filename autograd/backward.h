#pragma once

#include <backtape/autograd/tensor.h>

#include <optional>

namespace backtape {

/// How `grad` runs.
struct GradOptions {
  /// Record the backward pass, so that the gradients can be differentiated again.
  bool create_graph = false;
  /// Keep the saved values for another pass. By default, as `create_graph`.
  std::optional<bool> retain_graph{};
  /// Give zeros, not an error, for an input that the outputs do not depend on.
  bool allow_unused = false;
};

/// The gradients of the outputs by the inputs, leaving every `grad()` alone. `upstream` holds a gradient
/// for each output, and may be empty if each has one element.
std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const std::vector<Tensor>& upstream, GradOptions options = {},
                         Location where = Location::current());

/// The gradients of a one-element output.
std::vector<Tensor> grad(const Input& output, const std::vector<Tensor>& inputs, GradOptions options = {});
std::vector<Tensor> grad(const Input& output, std::initializer_list<Tensor> inputs, GradOptions options = {});
Tensor grad(const Input& output, const Tensor& input, GradOptions options = {});

}  // namespace backtape
