#pragma once

// Derivatives of functions. Their results can be differentiated again whenever the function's inputs,
// or tensors that it captures, require gradients; under a NoGradGuard they never can.

#include <backtape/autograd/tensor.h>

namespace backtape {

/// A function that gives a Tensor, and takes one to four tensors or a `const std::vector<Tensor>&`.
class TensorFunction {
 public:
  template <class F>
    requires(!std::same_as<F, TensorFunction>)
  TensorFunction(F function) {
    using T = const Tensor&;
    if constexpr (std::invocable<F&, T>) {
      spread(std::move(function), std::make_index_sequence<1>());
    } else if constexpr (std::invocable<F&, T, T>) {
      spread(std::move(function), std::make_index_sequence<2>());
    } else if constexpr (std::invocable<F&, T, T, T>) {
      spread(std::move(function), std::make_index_sequence<3>());
    } else if constexpr (std::invocable<F&, T, T, T, T>) {
      spread(std::move(function), std::make_index_sequence<4>());
    } else {
      call_ = std::move(function);
    }
  }

  Tensor operator()(const std::vector<Tensor>& inputs) const { return call_(inputs); }

 private:
  template <class F, std::size_t... kIndex>
  void spread(F function, std::index_sequence<kIndex...> /*indices*/) {
    call_ = [function = std::move(function)](const std::vector<Tensor>& inputs) mutable -> Tensor {
      require(inputs.size() == sizeof...(kIndex), "a function of {} tensors was given {}", sizeof...(kIndex),
              inputs.size());
      return function(inputs[kIndex]...);
    };
  }

  std::function<Tensor(const std::vector<Tensor>&)> call_;
};

/// A function's value, with a derivative: one tensor for one input, or a vector for a vector of inputs.
template <class Derivative>
struct ValueAnd {
  Tensor value;
  Derivative derivative;
};

using Tensors = std::vector<Tensor>;

/// The gradient of a function with one element.
ValueAnd<Tensors> value_and_grad(const TensorFunction& function, const Tensors& inputs);
ValueAnd<Tensor> value_and_grad(const TensorFunction& function, const Tensor& input);

/// vᵀ J, for a v in the shape of the value.
ValueAnd<Tensors> vjp(const TensorFunction& function, const Tensors& inputs, const Tensor& v);
ValueAnd<Tensor> vjp(const TensorFunction& function, const Tensor& input, const Tensor& v);

/// J v, for a v in the shape of the inputs. It costs two backward passes.
ValueAnd<Tensor> jvp(const TensorFunction& function, const Tensors& inputs, const Tensors& v);
ValueAnd<Tensor> jvp(const TensorFunction& function, const Tensor& input, const Tensor& v);

/// H v, for a function with one element.
ValueAnd<Tensors> hvp(const TensorFunction& function, const Tensors& inputs, const Tensors& v);
ValueAnd<Tensor> hvp(const TensorFunction& function, const Tensor& input, const Tensor& v);

/// For each input, the value's axes followed by the input's. It costs a backward pass for each element of the
/// value.
Tensors jacobian(const TensorFunction& function, const Tensors& inputs);
Tensor jacobian(const TensorFunction& function, const Tensor& input);

/// Block [i][j] has input i's axes followed by input j's.
std::vector<Tensors> hessian(const TensorFunction& function, const Tensors& inputs);
Tensor hessian(const TensorFunction& function, const Tensor& input);

}  // namespace backtape
