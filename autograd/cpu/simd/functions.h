#pragma once

// Transcendental functions of a Pack. But for exp, Eigen or Highway computes the ordinary range, whichever
// is faster; the C library computes the rare lanes outside it.

#include <backtape/autograd/cpu/simd/libm.h>

#include <Eigen/Core>
#include <hwy/contrib/math/math-inl.h>
#include <unsupported/Eigen/SpecialFunctions>

#include <cfloat>
#include <cmath>

namespace backtape::kernels::BACKTAPE_ISA {

template <class T>
inline constexpr bool kIsSingle = sizeof(T) == 4;

template <class T, class Function>
HWY_INLINE Pack<T> through_eigen(Pack<T> x, Function function) {
  Eigen::Array<T, Pack<T>::kLanes, 1> lanes;
  x.store(lanes.data());
  lanes = function(lanes);
  return Pack<T>::load(lanes.data());
}

/// `quick` in the lanes that are `ordinary`, and `exact(x)` in the others.
template <class T>
HWY_INLINE Pack<T> patched(Mask<T> ordinary, Pack<T> quick, Pack<T> x, double (*exact)(double)) {
  return HWY_LIKELY(ordinary.all()) ? quick : where(ordinary, quick, through_libm(x, exact));
}

/// Keeps an approximation inside the true function's range of ±1. NaN passes.
template <class T>
HWY_INLINE Pack<T> within_one(Pack<T> y) {
  return where(abs(y) > 1, hn::CopySign(Pack<T>(1).raw, y.raw), y);
}

/// Σ square^i / (kFirst + 2i)! up to the order kLast: the even or the odd half of exp's series.
template <int kFirst, int kLast, class T>
HWY_INLINE Pack<T> alternate_terms(Pack<T> square, double factorial) {
  if constexpr (kFirst + 2 > kLast) {
    return 1 / factorial;
  } else {
    const Pack<T> later = alternate_terms<kFirst + 2, kLast>(square, factorial * (kFirst + 1) * (kFirst + 2));
    return mul_add(later, square, Pack<T>(1 / factorial));
  }
}

/// exp(x) = 2^n exp(r), with |r| <= ln 2 / 2, for results that do not overflow. Those too small to be normal
/// numbers become 0. It takes half the time of the libraries' versions, which guard the whole range.
template <class T>
HWY_INLINE Pack<T> bounded_exp(Pack<T> x) {
  using P = Pack<T>;
  constexpr int kFractionBits = kIsSingle<T> ? 23 : 52;
  constexpr int kOrder = kIsSingle<T> ? 7 : 13;
  // Adding this rounds to a whole number, and leaves the exponent of 2^n in the lowest bits.
  constexpr double kRounder = kIsSingle<T> ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  // The first part of ln 2 is so short that n times it is exact.
  constexpr double kLogHigh = kIsSingle<T> ? 0x1.62ep-1 : 0x1.62e42feep-1;  // NOLINT(modernize-use-std-numbers)
  constexpr double kLogLow = kIsSingle<T> ? M_LN2 - kLogHigh : 0x1.a39ef35793c76p-33;
  const P rounded = mul_add(x, P(M_LOG2E), P(kRounder));
  const P n = rounded - kRounder;
  const P r = mul_add(n, P(-kLogLow), mul_add(n, P(-kLogHigh), x));
  const P square = r * r;
  const P tail = mul_add(alternate_terms<3, kOrder>(square, 6), r, alternate_terms<2, kOrder>(square, 2));
  const auto bits = hn::BitCast(hn::RebindToUnsigned<typename P::Tag>(), rounded.raw);
  const P power = hn::BitCast(typename P::Tag(), hn::ShiftLeft<kFractionBits>(bits));
  return hn::IfThenZeroElse((x < (kIsSingle<T> ? -87.0 : -708.0)).raw, ((1 + mul_add(tail, square, r)) * power).raw);
}

template <class T>
HWY_INLINE Pack<T> exp(Pack<T> x) {
  const Mask<T> ordinary = (abs(x) <= (kIsSingle<T> ? 87.0 : 708.0)) | (x < (kIsSingle<T> ? -104.0 : -746.0));
  return patched(ordinary, bounded_exp(x), x, ::exp);
}

template <class T>
HWY_INLINE Pack<T> log(Pack<T> x) {
  const Mask<T> ordinary = (x >= (kIsSingle<T> ? FLT_MIN : DBL_MIN)) | (x == 0);
  return patched(ordinary, through_eigen(x, [](const auto& a) { return a.log(); }), x, ::log);
}

template <class T>
HWY_INLINE Pack<T> log1p(Pack<T> x) {
  return patched<T>((x > -0.999) & (x < 1e30), hn::Log1p(typename Pack<T>::Tag(), x.raw), x, ::log1p);
}

template <class T>
HWY_INLINE Pack<T> expm1(Pack<T> x) {
  const Pack<T> bounded = quick_max(x, -80);
  return patched<T>(x < 80, hn::Expm1(typename Pack<T>::Tag(), bounded.raw), x, ::expm1);
}

template <class T>
HWY_INLINE Pack<T> sin(Pack<T> x) {
  return patched<T>(abs(x) < 1e4, within_one<T>(hn::Sin(typename Pack<T>::Tag(), x.raw)), x, ::sin);
}

template <class T>
HWY_INLINE Pack<T> cos(Pack<T> x) {
  return patched<T>(abs(x) < 1e4, within_one<T>(hn::Cos(typename Pack<T>::Tag(), x.raw)), x, ::cos);
}

template <class T>
HWY_INLINE Pack<T> tanh(Pack<T> x) {
  if constexpr (kIsSingle<T>) {
    // Eigen's approximation levels off just short of 1, which would leave a slope where there is none.
    const Pack<T> one = hn::CopySign(Pack<T>(1).raw, x.raw);
    const Pack<T> y = through_eigen(x, [](const auto& a) { return a.tanh(); });
    return where((abs(x) > 8.5) | (abs(y) > 1), one, y);
  }
  return where(x == x, hn::Tanh(typename Pack<T>::Tag(), x.raw), x);
}

template <class T>
HWY_INLINE Pack<T> erf(Pack<T> x) {
  if constexpr (kIsSingle<T>) {
    // Eigen's approximation fails where its products become subnormal.
    return where(abs(x) < 1e-20, x * M_2_SQRTPI, within_one(through_eigen(x, [](const auto& a) { return a.erf(); })));
  }
  return libm::erf(x);
}

template <class T>
HWY_INLINE Pack<T> sigmoid(Pack<T> x) {
  const Pack<T> small = bounded_exp(-abs(x));
  return where(x < 0, small, 1) / (1 + small);
}

using libm::cosh, libm::sinh;  // the gradients need the names that tensors have

template <class T>
HWY_INLINE Pack<T> lgamma(Pack<T> x) {
  return through_libm(x, [](double lane) {
    int sign = 0;
    return kIsSingle<T> ? ::lgammaf_r(static_cast<float>(lane), &sign) : ::lgamma_r(lane, &sign);
  });
}

template <class T>
HWY_INLINE Pack<T> digamma(Pack<T> x) {
  return where(x == 0, -1 / x, through_libm(x, [](double lane) { return Eigen::numext::digamma(lane); }));
}

template <class T>
HWY_INLINE Pack<T> digamma_derivative(Pack<T> x, std::type_identity_t<Pack<T>> order) {
  // The first is a gradient, and Eigen's ζ takes a dozen powers. So it moves x up, to where Stirling's series is exact.
  Pack<T> first = 0;
  const Mask<T> has_series = (order == 1) & (x > 0);
  if (order.first_lane() == 1) {
    constexpr int kShift = kIsSingle<T> ? 4 : 12;
    const Pack<T> inverse = 1 / (x + kShift);
    for (const double bernoulli : {-691.0 / 2730, 5.0 / 66, -1.0 / 30, 1.0 / 42, -1.0 / 30, 1.0 / 6})
      first = (first + bernoulli) * inverse * inverse;
    first = (first + 0.5 * inverse + 1) * inverse;
    for (int k = kShift; k-- > 0;) first = first + 1 / ((x + k) * (x + k));
    if (has_series.all()) return first;
  }
  // The others are ζ(order + 1, x) times ± order!.
  double factor = -1;
  for (int n = 1; n <= static_cast<int>(order.first_lane()); ++n) factor *= -n;
  const auto zeta = [](double power, double lane) { return lane == INFINITY ? 0 : Eigen::numext::zeta(power, lane); };
  return where(has_series, first, factor * through_libm(order + 1, x, zeta));
}

template <class T>
HWY_INLINE Pack<T> erfinv(Pack<T> x) {
  const Pack<T> size = abs(x);
  const Pack<T> y = -M_SQRT1_2 * through_eigen(0.5 * (1 - size), [](const auto& a) { return a.ndtri(); });
  // 1 − |x| has lost the digits of a small x, which a Newton step brings back.
  const Pack<T> near = where(size < 0.5, y, 0);
  const Pack<T> better = near - (erf(near) - size) / M_2_SQRTPI * (1 + near * near * (1 + 0.5 * near * near));
  const Pack<T> result =
      where(size < 1e-4, size / M_2_SQRTPI * (1 + M_PI / 12 * size * size), where(size < 0.5, better, y));
  return hn::CopySign(where(size < 1, result, where(size == 1, INFINITY, Pack<T>(NAN))).raw, x.raw);
}

/// With a fused multiply-add it is exact, unless the quotient is huge or was rounded up to a whole number.
template <class T>
HWY_INLINE Pack<T> fmod(Pack<T> a, Pack<T> b) {
  const Pack<T> quotient = trunc(abs(a / b));
  const Pack<T> rest = mul_add(-quotient, abs(b), abs(a));
  const Mask<T> ordinary = (quotient < (HWY_NATIVE_FMA ? 0x1p23 : 0)) & (rest >= 0);
  const Pack<T> quick = hn::CopySign(rest.raw, a.raw);
  return HWY_LIKELY(ordinary.all()) ? quick : where(ordinary, quick, through_libm(a, b, ::fmod));
}

}  // namespace backtape::kernels::BACKTAPE_ISA
