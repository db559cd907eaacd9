#pragma once

// Element-wise ops on two operands, each a tensor or a number, with NumPy's broadcasting and PyTorch's
// type promotion.

#include <backtape/autograd/tensor.h>

#include <optional>

namespace backtape {

/// The sum, difference and product.
Tensor add(const Operand& a, const Operand& b);
Tensor sub(const Operand& a, const Operand& b);
Tensor mul(const Operand& a, const Operand& b);
/// True division: integers give float32.
Tensor div(const Operand& a, const Operand& b);
/// An integer to a negative integer power gives the whole part.
Tensor pow(const Operand& base, const Operand& exponent);
/// −x and x².
Tensor neg(const DonatableInput& x);
Tensor square(const DonatableInput& x);

/// NaN wins, and a tie splits the gradient evenly.
Tensor minimum(const Operand& a, const Operand& b);
Tensor maximum(const Operand& a, const Operand& b);

/// Limits x to [low, high]; either bound may be `{}`. The gradient passes at the bounds.
Tensor clamp(const Input& x, std::optional<Scalar> low, std::optional<Scalar> high = {});

/// The same with bounds that are tensors. Where they cross, the upper one wins.
Tensor clamp(const Input& x, const Tensor& low, const Tensor& high = {});

/// What is left of a after whole multiples of b: with b's sign, and with a's. An integer b must not be 0.
Tensor remainder(const Operand& a, const Operand& b);
Tensor fmod(const Operand& a, const Operand& b);
/// The angle of the point (x, y). Its gradient at the origin is 0.
Tensor atan2(const Operand& y, const Operand& x);
/// log(exp(a) + exp(b)), without overflow.
Tensor logaddexp(const Operand& a, const Operand& b);
/// x log(y), and 0 where x is.
Tensor xlogy(const Operand& x, const Operand& y);
/// start + weight (end − start), exact at both ends.
Tensor lerp(const Input& start, const Tensor& end, const Operand& weight);

/// The same ops as operators.
inline Tensor operator%(const Operand& a, const Operand& b) { return remainder(a, b); }
inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return sub(a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return mul(a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return div(a, b); }
inline Tensor operator-(const DonatableInput& x) { return neg(x); }

}  // namespace backtape
