#pragma once

// Pieces of formulas.inc that are too long for its table. V is a SIMD vector or a Tensor.

#include <cmath>

namespace backtape::formula {

enum class Domain : unsigned char { Real, Exact, Tunable };

inline constexpr double kInverseSqrtTwoPi = M_2_SQRTPI * M_SQRT1_2 / 2;
inline constexpr double kGeluScale = 2 * kInverseSqrtTwoPi;
inline constexpr double kGeluCubic = 0.044715;

/// 0, as a function of g, so that it can be differentiated again.
template <class V>
[[gnu::always_inline]] inline V zero_slope(const V& g) {
  return where(g < -INFINITY, g, 0);
}

template <class V>
[[gnu::always_inline]] inline V normal_cdf(const V& x) {
  return 0.5 + 0.5 * erf(x * M_SQRT1_2);
}

template <class V>
[[gnu::always_inline]] inline V normal_pdf(const V& x) {
  return kInverseSqrtTwoPi * exp(-0.5 * x * x);
}

template <class V>
[[gnu::always_inline]] inline V silu_slope(const V& x, const V& gate) {
  return gate * (1 + x * (1 - gate));
}

template <class V>
[[gnu::always_inline]] inline V gelu_gate(const V& x) {
  return tanh(x * (kGeluScale + kGeluScale * kGeluCubic * x * x));
}

template <class V>
[[gnu::always_inline]] inline V gelu_tanh_slope(const V& x, const V& gate) {
  // Long before the square overflows, the gate is ±1.
  const V bend = x * (1 - gate * gate) * (kGeluScale + 3 * kGeluScale * kGeluCubic * x * x);
  return 0.5 * (1 + gate + where(x * x < 1e4, bend, 0));
}

/// tanh(softplus(x)), with one exponential.
template <class V>
[[gnu::always_inline]] inline V mish_gate(const V& x) {
  const V power = exp(where(x > 20, 20, x));
  const V grown = power * (power + 2);
  return grown / (grown + 2);
}

template <class V>
[[gnu::always_inline]] inline V mish_slope(const V& x, const V& gate) {
  return gate + where(x > 20, 0, x) * (1 - gate * gate) * sigmoid(x);
}

}  // namespace backtape::formula
