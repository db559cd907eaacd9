#pragma once

// Derivatives of functions. Their results can be differentiated again whenever the function's inputs,
// or tensors that it captures, require gradients; under a NoGradGuard they never can.

#include <backtape/autograd/tensor_function.h>

namespace backtape {

/// A function's value, with a derivative: one tensor for one input, or a vector for a vector of inputs.
template <class Derivative>
struct ValueAnd {
  Tensor value;
  Derivative derivative;
};

/// The gradient of a function with one element.
ValueAnd<Tensors> value_and_grad(const TensorFunction& function, const Tensors& inputs);
ValueAnd<Tensor> value_and_grad(const TensorFunction& function, const Tensor& input);

/// vᵀ J, for a v in the shape of the value.
ValueAnd<Tensors> vjp(const TensorFunction& function, const Tensors& inputs, const Tensor& v);
ValueAnd<Tensor> vjp(const TensorFunction& function, const Tensor& input, const Tensor& v);

/// J v, for a v in the shape of the inputs. It is one forward pass, which records nothing for its own sake.
ValueAnd<Tensor> jvp(const TensorFunction& function, const Tensors& inputs, const Tensors& v,
                     Location where = Location::current());
ValueAnd<Tensor> jvp(const TensorFunction& function, const Tensor& input, const Tensor& v,
                     Location where = Location::current());

/// H v, for a function with one element. It is forward mode over reverse mode.
ValueAnd<Tensors> hvp(const TensorFunction& function, const Tensors& inputs, const Tensors& v,
                      Location where = Location::current());
ValueAnd<Tensor> hvp(const TensorFunction& function, const Tensor& input, const Tensor& v,
                     Location where = Location::current());

/// For each input, the value's axes followed by the input's. It calls the function once, and then takes a batch of
/// columns or of rows, whichever are fewer.
Tensors jacobian(const TensorFunction& function, const Tensors& inputs, Location where = Location::current());
Tensor jacobian(const TensorFunction& function, const Tensor& input, Location where = Location::current());
/// The same by columns, in forward mode, which keeps no tape. For over 16 columns it calls the function more than once.
Tensors jacfwd(const TensorFunction& function, const Tensors& inputs, Location where = Location::current());
Tensor jacfwd(const TensorFunction& function, const Tensor& input, Location where = Location::current());
/// The same by rows, in reverse mode.
Tensors jacrev(const TensorFunction& function, const Tensors& inputs, Location where = Location::current());
Tensor jacrev(const TensorFunction& function, const Tensor& input, Location where = Location::current());

/// Block [i][j] has input i's axes followed by input j's. It is `jacfwd` of the gradient.
std::vector<Tensors> hessian(const TensorFunction& function, const Tensors& inputs,
                             Location where = Location::current());
Tensor hessian(const TensorFunction& function, const Tensor& input, Location where = Location::current());

namespace detail {
/// Checks that each input has a vector of its shape.
void require_alike(const char* name, const Tensors& inputs, const Tensors& v);
}  // namespace detail
}  // namespace backtape
