#pragma once

// Element-wise functions of one tensor. Their formulas are in cpu/formulas.inc.

#include <backtape/autograd/tensor.h>

namespace backtape {

// These keep an integer type.
Tensor abs(const Input& x);
Tensor sign(const Input& x);
Tensor floor(const Input& x);
Tensor ceil(const Input& x);
Tensor relu(const Input& x);

// These turn integers into float32.
Tensor exp(const Input& x);
Tensor expm1(const Input& x);
Tensor log(const Input& x);
Tensor log1p(const Input& x);
Tensor sqrt(const Input& x);
Tensor rsqrt(const Input& x);
Tensor sin(const Input& x);
Tensor cos(const Input& x);
Tensor tanh(const Input& x);
Tensor erf(const Input& x);
Tensor sigmoid(const Input& x);
/// log(1 + exp(x)).
Tensor softplus(const Input& x);
/// x sigmoid(x).
Tensor silu(const Input& x);
/// x times the standard normal distribution function.
Tensor gelu(const Input& x);
/// GELU's tanh approximation.
Tensor gelu_tanh(const Input& x);
/// x² / 2 within `p` of zero, and a straight line beyond.
Tensor huber(const Input& x, double p = 1.0);
/// `p` is the slope below zero.
Tensor leaky_relu(const Input& x, double p = 0.01);
/// `p` is alpha: the function tends to −p.
Tensor elu(const Input& x, double p = 1.0);

}  // namespace backtape
