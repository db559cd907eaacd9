#pragma once

// The C library's functions on Packs. Recent glibc has vector forms of them for x86; elsewhere they take a lane at a
// time.

#include <backtape/autograd/cpu/simd/pack.h>

#include <cmath>

namespace backtape::kernels::BACKTAPE_ISA {

template <class T>
[[gnu::noinline]] Pack<T> through_libm(Pack<T> x, double (*function)(double)) {
  T lanes[Pack<T>::kLanes];
  x.store(lanes);
  for (T& lane : lanes) lane = static_cast<T>(function(lane));
  return Pack<T>::load(lanes);
}

template <class T>
[[gnu::noinline]] Pack<T> through_libm(Pack<T> a, Pack<T> b, double (*function)(double, double)) {
  T first[Pack<T>::kLanes];
  T second[Pack<T>::kLanes];
  a.store(first), b.store(second);
  for (int64_t i = 0; i < Pack<T>::kLanes; ++i) first[i] = static_cast<T>(function(first[i], second[i]));
  return Pack<T>::load(first);
}

namespace libm {

#if defined(__x86_64__) && defined(__GLIBC__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235
// Their names are those of the vector ABI.
#if HWY_TARGET <= HWY_AVX3
#define BACKTAPE_FLOATS "_ZGVeN16"
#define BACKTAPE_DOUBLES "_ZGVeN8"
#elif HWY_TARGET == HWY_AVX2
#define BACKTAPE_FLOATS "_ZGVdN8"
#define BACKTAPE_DOUBLES "_ZGVdN4"
#else
#define BACKTAPE_FLOATS "_ZGVbN4"
#define BACKTAPE_DOUBLES "_ZGVbN2"
#endif
using Floats = decltype(Pack<float>().raw.raw);
using Doubles = decltype(Pack<double>().raw.raw);

#define BACKTAPE_FROM_LIBM(name, arguments, ...)                                                  \
  Floats vector_##name(Floats __VA_OPT__(, Floats)) asm(BACKTAPE_FLOATS arguments "_" #name "f"); \
  Doubles vector_##name(Doubles __VA_OPT__(, Doubles)) asm(BACKTAPE_DOUBLES arguments "_" #name); \
  template <class T, class... Second>                                                             \
  HWY_INLINE Pack<T> name(Pack<T> x, Second... y) {                                               \
    return typename Pack<T>::Vector{vector_##name(x.raw.raw, y.raw.raw...)};                      \
  }
#else
#define BACKTAPE_FROM_LIBM(name, ...)               \
  template <class T, class... Second>               \
  HWY_INLINE Pack<T> name(Pack<T> x, Second... y) { \
    return through_libm(x, y..., ::name);           \
  }
#endif

BACKTAPE_FROM_LIBM(tan, "v", )
BACKTAPE_FROM_LIBM(asin, "v", )
BACKTAPE_FROM_LIBM(acos, "v", )
BACKTAPE_FROM_LIBM(atan, "v", )
BACKTAPE_FROM_LIBM(sinh, "v", )
BACKTAPE_FROM_LIBM(cosh, "v", )
BACKTAPE_FROM_LIBM(asinh, "v", )
BACKTAPE_FROM_LIBM(acosh, "v", )
BACKTAPE_FROM_LIBM(atanh, "v", )
BACKTAPE_FROM_LIBM(log2, "v", )
BACKTAPE_FROM_LIBM(log10, "v", )
BACKTAPE_FROM_LIBM(exp2, "v", )
BACKTAPE_FROM_LIBM(erf, "v", )
BACKTAPE_FROM_LIBM(erfc, "v", )
BACKTAPE_FROM_LIBM(atan2, "vv", second)

}  // namespace libm
}  // namespace backtape::kernels::BACKTAPE_ISA
