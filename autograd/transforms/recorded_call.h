#pragma once

#include <backtape/autograd/tensor_function.h>

namespace backtape::detail {

/// One recorded call of a function, on stand-ins for its inputs. Recording stays on for as long as it lives.
class RecordedCall {
 public:
  RecordedCall(const TensorFunction& function, const Tensors& given);

  /// Throws unless the output has one element.
  void require_one_element(const char* name) const;
  /// Gradients as the caller gets them.
  Tensors pull_back(const Tensors& from, const Tensors& to, const Tensors& upstream) const;
  /// The output's gradients, to differentiate further.
  Tensors recorded_gradients(const Tensors& upstream = {}) const;
  Tensor value() const;
  /// The value, followed by its gradients.
  Tensors value_and_gradients(const char* name) const;

  Tensors inputs;
  Tensor output;

 private:
  bool was_recording_ = is_grad_enabled();
  Override<bool> recording_{context.grad_enabled, true};
  bool differentiable_ = false;
};

}  // namespace backtape::detail
