#pragma once

// Transcendental functions of a Pack. Eigen or Highway computes the ordinary range, whichever has the
// function in vector form; the C library computes the rare lanes outside it.

#include <backtape/autograd/kernels/simd/pack.h>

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

template <class T>
[[gnu::noinline, gnu::cold]] Pack<T> through_libm(Pack<T> x, double (*function)(double)) {
  T lanes[Pack<T>::kLanes];
  x.store(lanes);
  for (T& lane : lanes) lane = static_cast<T>(function(lane));
  return Pack<T>::load(lanes);
}

/// `quick` in the lanes that are `ordinary`, and `exact(x)` in the others.
template <class T>
HWY_INLINE Pack<T> patched(Mask<T> ordinary, Pack<T> quick, Pack<T> x, double (*exact)(double)) {
  return HWY_LIKELY(ordinary.all()) ? quick : where(ordinary, quick, through_libm(x, exact));
}

/// exp for x <= 0 or NaN. Results too small to be normal numbers become 0.
template <class T>
HWY_INLINE Pack<T> exp_of_negative(Pack<T> x) {
  const Mask<T> vanishes = x < (kIsSingle<T> ? -87.0 : -708.0);
  return where(vanishes, 0, through_eigen(where(vanishes, 0, x), [](const auto& a) { return a.exp(); }));
}

template <class T>
HWY_INLINE Pack<T> exp(Pack<T> x) {
  const Mask<T> ordinary = (abs(x) <= (kIsSingle<T> ? 87.0 : 708.0)) | (x < (kIsSingle<T> ? -104.0 : -746.0));
  return patched(ordinary, exp_of_negative(x), x, ::exp);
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
  if constexpr (kIsSingle<T>)
    return patched(abs(x) < 1e4, through_eigen(x, [](const auto& a) { return a.sin(); }), x, ::sin);
  return patched<T>(abs(x) < 1e4, hn::Sin(typename Pack<T>::Tag(), x.raw), x, ::sin);
}

template <class T>
HWY_INLINE Pack<T> cos(Pack<T> x) {
  if constexpr (kIsSingle<T>)
    return patched(abs(x) < 1e4, through_eigen(x, [](const auto& a) { return a.cos(); }), x, ::cos);
  return patched<T>(abs(x) < 1e4, hn::Cos(typename Pack<T>::Tag(), x.raw), x, ::cos);
}

template <class T>
HWY_INLINE Pack<T> tanh(Pack<T> x) {
  if constexpr (kIsSingle<T>) {
    // Eigen's approximation levels off just short of 1, which would leave a slope where there is none.
    const Pack<T> one = hn::CopySign(Pack<T>(1).raw, x.raw);
    return where(abs(x) > 8.5, one, through_eigen(x, [](const auto& a) { return a.tanh(); }));
  }
  return where(x == x, hn::Tanh(typename Pack<T>::Tag(), x.raw), x);
}

template <class T>
HWY_INLINE Pack<T> erf(Pack<T> x) {
  // Eigen's approximation loses its relative accuracy where its products become subnormal.
  return where(abs(x) < 1e-20, x * M_2_SQRTPI, through_eigen(x, [](const auto& a) { return a.erf(); }));
}

template <class T>
HWY_INLINE Pack<T> sigmoid(Pack<T> x) {
  const Pack<T> small = exp_of_negative(-abs(x));
  return where(x < 0, small, 1) / (1 + small);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
