#pragma once

// The processor features that a compiler may use in the kernels: X(its macro, the name to ask the processor
// by).

#ifdef __x86_64__
// clang-format off
#define BACKTAPE_FEATURES(X)                                                                        \
  X(__SSSE3__, "ssse3") X(__SSE4_2__, "sse4.2") X(__POPCNT__, "popcnt") X(__AVX__, "avx")           \
  X(__AVX2__, "avx2") X(__FMA__, "fma") X(__BMI2__, "bmi2") X(__AVX512F__, "avx512f")               \
  X(__AVX512VL__, "avx512vl") X(__AVX512BW__, "avx512bw") X(__AVX512DQ__, "avx512dq")               \
  X(__AVX512VBMI__, "avx512vbmi") X(__AVX512VBMI2__, "avx512vbmi2") X(__AVX512VNNI__, "avx512vnni")
// clang-format on
#else
#define BACKTAPE_FEATURES(X)
#endif
