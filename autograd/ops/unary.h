#pragma once

// Element-wise functions of one tensor. Their formulas are in cpu/formulas.inc.

#include <backtape/autograd/tensor.h>

namespace backtape {

// These keep an integer type.
Tensor abs(const DonatableInput& x);
Tensor sign(const DonatableInput& x);
Tensor floor(const DonatableInput& x);
Tensor ceil(const DonatableInput& x);
Tensor relu(const DonatableInput& x);

// These turn integers into float32.
Tensor exp(const DonatableInput& x);
Tensor expm1(const DonatableInput& x);
Tensor log(const DonatableInput& x);
Tensor log1p(const DonatableInput& x);
Tensor sqrt(const DonatableInput& x);
Tensor rsqrt(const DonatableInput& x);
Tensor sin(const DonatableInput& x);
Tensor cos(const DonatableInput& x);
Tensor tanh(const DonatableInput& x);
Tensor erf(const DonatableInput& x);
Tensor sigmoid(const DonatableInput& x);
/// log(1 + exp(x)).
Tensor softplus(const DonatableInput& x);
/// x sigmoid(x).
Tensor silu(const DonatableInput& x);
/// x times the standard normal distribution function.
Tensor gelu(const DonatableInput& x);
/// GELU's tanh approximation.
Tensor gelu_tanh(const DonatableInput& x);
/// x² / 2 within `p` of zero, and a straight line beyond.
Tensor huber(const DonatableInput& x, double p = 1.0);
/// `p` is the slope below zero.
Tensor leaky_relu(const DonatableInput& x, double p = 0.01);
/// `p` is alpha: the function tends to −p.
Tensor elu(const DonatableInput& x, double p = 1.0);

}  // namespace backtape
