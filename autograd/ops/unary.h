#pragma once

// Element-wise functions of one tensor. Their formulas are in cpu/formulas.inc.

#include <backtape/autograd/tensor.h>

namespace backtape {

// These keep an integer type.
Tensor abs(const DonatableInput& x);
Tensor sign(const DonatableInput& x);
Tensor floor(const DonatableInput& x);
Tensor ceil(const DonatableInput& x);
Tensor trunc(const DonatableInput& x);
/// Halves go to the even neighbour.
Tensor round(const DonatableInput& x);
Tensor relu(const DonatableInput& x);
Tensor relu6(const DonatableInput& x);

// These turn integers into float32.
Tensor exp(const DonatableInput& x);
Tensor expm1(const DonatableInput& x);
Tensor log(const DonatableInput& x);
Tensor log1p(const DonatableInput& x);
Tensor sqrt(const DonatableInput& x);
Tensor rsqrt(const DonatableInput& x);
Tensor sin(const DonatableInput& x);
Tensor cos(const DonatableInput& x);
Tensor tan(const DonatableInput& x);
Tensor asin(const DonatableInput& x);
Tensor acos(const DonatableInput& x);
Tensor atan(const DonatableInput& x);
Tensor sinh(const DonatableInput& x);
Tensor cosh(const DonatableInput& x);
Tensor tanh(const DonatableInput& x);
Tensor asinh(const DonatableInput& x);
Tensor acosh(const DonatableInput& x);
Tensor atanh(const DonatableInput& x);
Tensor exp2(const DonatableInput& x);
Tensor log2(const DonatableInput& x);
Tensor log10(const DonatableInput& x);
Tensor reciprocal(const DonatableInput& x);
Tensor erf(const DonatableInput& x);
Tensor erfc(const DonatableInput& x);
Tensor erfinv(const DonatableInput& x);
/// log |Γ(x)|, its derivative, and the n-th derivative of that.
Tensor lgamma(const DonatableInput& x);
Tensor digamma(const DonatableInput& x);
Tensor polygamma(Integer n, const Input& x);
Tensor logsigmoid(const DonatableInput& x);
Tensor sigmoid(const DonatableInput& x);
/// log(1 + exp(x)).
Tensor softplus(const DonatableInput& x);
/// x sigmoid(x).
Tensor silu(const DonatableInput& x);
/// x tanh(softplus(x)), and x relu6(x + 3) / 6.
Tensor mish(const DonatableInput& x);
Tensor hardswish(const DonatableInput& x);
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

/// The first half along an axis, times the sigmoid of the second.
Tensor glu(const Input& x, Axis axis = -1);
/// A leaky ReLU whose slope is a tensor: of one element, or of one for each channel, on axis 1.
Tensor prelu(const Input& x, const Tensor& weight);
/// Replaces NaN and the infinities; those by default with the type's largest numbers.
Tensor nan_to_num(const Input& x, double nan = 0, std::optional<double> posinf = {}, std::optional<double> neginf = {});

}  // namespace backtape
