#pragma once

// Comparisons and logic, which give bool tensors, and the ops that choose by them.

#include <backtape/autograd/tensor.h>

namespace backtape {

/// ==, !=, <, <=, > and >=, with broadcasting. Only `ne` holds for NaN.
Tensor eq(const Operand& a, const Operand& b);
Tensor ne(const Operand& a, const Operand& b);
Tensor lt(const Operand& a, const Operand& b);
Tensor le(const Operand& a, const Operand& b);
Tensor gt(const Operand& a, const Operand& b);
Tensor ge(const Operand& a, const Operand& b);

/// Any element but 0 counts as true.
Tensor logical_and(const Input& a, const Tensor& b);
Tensor logical_or(const Input& a, const Tensor& b);
Tensor logical_xor(const Input& a, const Tensor& b);
Tensor logical_not(const Input& x);

/// Which elements are NaN, infinite, or neither.
Tensor isnan(const Input& x);
Tensor isinf(const Input& x);
Tensor isfinite(const Input& x);

/// Whether no element is NaN or infinite. It is quicker than `all(isfinite(x))`.
bool all_finite(const Input& x);

/// Throws with the message, which must be a literal, unless every element is true. Unlike a branch on `item()`, it
/// works under `vmap` and `compile`.
void check_all(const Input& condition, const char* message);

/// a where the bool `condition` holds, else b.
Tensor where(const Input& condition, const Operand& a, const Operand& b);

/// x, with `value` where the bool `mask` holds. The mask broadcasts to x's shape.
Tensor masked_fill(const Input& x, const Tensor& mask, Scalar value);

/// Whether the shapes and all elements are the same.
bool equal(const Input& a, const Tensor& b);

/// Whether |a − b| ≤ atol + rtol |b| everywhere. Equal infinities are close; NaN never is.
bool allclose(const Input& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8);

/// The same ops as operators. && and || evaluate both sides.
inline Tensor operator==(const Operand& a, const Operand& b) { return eq(a, b); }
inline Tensor operator!=(const Operand& a, const Operand& b) { return ne(a, b); }
inline Tensor operator<(const Operand& a, const Operand& b) { return lt(a, b); }
inline Tensor operator<=(const Operand& a, const Operand& b) { return le(a, b); }
inline Tensor operator>(const Operand& a, const Operand& b) { return gt(a, b); }
inline Tensor operator>=(const Operand& a, const Operand& b) { return ge(a, b); }
inline Tensor operator&&(const Input& a, const Tensor& b) { return logical_and(a, b); }
inline Tensor operator||(const Input& a, const Tensor& b) { return logical_or(a, b); }
inline Tensor operator!(const Input& x) { return logical_not(x); }

}  // namespace backtape
