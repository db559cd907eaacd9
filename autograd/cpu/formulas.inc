// Every element-wise function, with its derivative. Forward mode uses the same formulas, with a tangent for g.
//
// BACKTAPE_UNARY(name, domain, read, value, gradient)
//   domain    Real: integers become float32. Exact: integers stay integers.
//             Tunable: as Real, and the function takes one more number, `p`.
//   read      What the gradient reads: the input `x`, the result `y`, or nothing: `_`.
//   value     The result, from x.
//   gradient  The input's gradient, from the result's gradient `g` and what it reads.
//
// Both formulas are compiled on SIMD vectors, as one pass each. The gradient is also compiled on
// tensors, which is what higher derivatives differentiate.
//
// BACKTAPE_BINARY(name, kernel, cycles for eight elements, reads, a's gradient, reads, b's gradient)
//   The kernels are in simd/elementwise.cpp. Each gradient may read the inputs `a` and `b`, and the result `y`.

// clang-format off
BACKTAPE_UNARY(neg,        Exact,   _, -wrapping(x),                         -g)
BACKTAPE_UNARY(square,     Exact,   x, wrapping(x) * wrapping(x),            2 * g * x)
BACKTAPE_UNARY(abs,        Exact,   x, abs(x),                               g * sign(x))
BACKTAPE_UNARY(sign,       Exact,   _, sign(x),                              zero_slope(g))
BACKTAPE_UNARY(floor,      Exact,   _, floor(x),                             zero_slope(g))
BACKTAPE_UNARY(ceil,       Exact,   _, -floor(-x),                           zero_slope(g))
BACKTAPE_UNARY(relu,       Exact,   y, where(x < 0, 0, x),                   where(y <= 0, 0, g))
BACKTAPE_UNARY(exp,        Real,    y, exp(x),                               g * y)
BACKTAPE_UNARY(expm1,      Real,    x, expm1(x),                             g * exp(x))
BACKTAPE_UNARY(log,        Real,    x, log(x),                               g / x)
BACKTAPE_UNARY(log1p,      Real,    x, log1p(x),                             g / (1 + x))
BACKTAPE_UNARY(sqrt,       Real,    y, sqrt(x),                              g / (2 * y))
BACKTAPE_UNARY(rsqrt,      Real,    y, 1 / sqrt(x),                          -0.5 * g * y * y * y)
BACKTAPE_UNARY(sin,        Real,    x, sin(x),                               g * cos(x))
BACKTAPE_UNARY(cos,        Real,    x, cos(x),                               -g * sin(x))
BACKTAPE_UNARY(tanh,       Real,    y, tanh(x),                              g * (1 - y * y))
BACKTAPE_UNARY(erf,        Real,    x, erf(x),                               g * M_2_SQRTPI * exp(-x * x))
BACKTAPE_UNARY(sigmoid,    Real,    y, sigmoid(x),                           g * y * (1 - y))
BACKTAPE_UNARY(softplus,   Real,    x, where(x < 0, 0, x) + log1p(exp(-abs(x))), g * sigmoid(x))
BACKTAPE_UNARY(silu,       Real,    x, x * sigmoid(x),                       g * silu_slope(x, sigmoid(x)))
BACKTAPE_UNARY(gelu,       Real,    x, x * normal_cdf(x),                    g * (normal_cdf(x) + x * normal_pdf(x)))
BACKTAPE_UNARY(gelu_tanh,  Real,    x, x * (0.5 + 0.5 * gelu_gate(x)),       g * gelu_tanh_slope(x, gelu_gate(x)))
BACKTAPE_UNARY(round,      Exact,   _, round(x),                             zero_slope(g))
BACKTAPE_UNARY(trunc,      Exact,   _, trunc(x),                             zero_slope(g))
BACKTAPE_UNARY(relu6,      Exact,   x, where(x < 0, 0, where(x > 6, 6, x)),  where(x <= 0, 0, where(x >= 6, 0, g)))
BACKTAPE_UNARY(reciprocal, Real,    y, 1 / x,                                -g * y * y)
BACKTAPE_UNARY(exp2,       Real,    y, libm::exp2(x),                        g * y * M_LN2)
BACKTAPE_UNARY(log2,       Real,    x, libm::log2(x),                        g / (x * M_LN2))
BACKTAPE_UNARY(log10,      Real,    x, libm::log10(x),                       g / (x * M_LN10))
BACKTAPE_UNARY(tan,        Real,    y, libm::tan(x),                         g * (1 + y * y))
BACKTAPE_UNARY(asin,       Real,    x, libm::asin(x),                        g / sqrt((1 - x) * (1 + x)))
BACKTAPE_UNARY(acos,       Real,    x, libm::acos(x),                        -g / sqrt((1 - x) * (1 + x)))
BACKTAPE_UNARY(atan,       Real,    x, libm::atan(x),                        g / (1 + x * x))
BACKTAPE_UNARY(sinh,       Real,    x, libm::sinh(x),                        g * cosh(x))
BACKTAPE_UNARY(cosh,       Real,    x, libm::cosh(x),                        g * sinh(x))
BACKTAPE_UNARY(asinh,      Real,    x, libm::asinh(x),                       g / where(abs(x) > 1e18, abs(x), sqrt(1 + x * x)))
BACKTAPE_UNARY(acosh,      Real,    x, libm::acosh(x),                       g / (sqrt(x - 1) * sqrt(x + 1)))
BACKTAPE_UNARY(atanh,      Real,    x, libm::atanh(x),                       g / ((1 - x) * (1 + x)))
BACKTAPE_UNARY(erfc,       Real,    x, libm::erfc(x),                        -g * M_2_SQRTPI * exp(-x * x))
BACKTAPE_UNARY(erfinv,     Real,    y, erfinv(x),                            g / M_2_SQRTPI * exp(y * y))
BACKTAPE_UNARY(lgamma,     Real,    x, lgamma(x),                            g * digamma(x))
BACKTAPE_UNARY(digamma,    Real,    x, digamma(x),                           g * digamma_derivative(x, 1))
BACKTAPE_UNARY(digamma_derivative, Tunable, x, digamma_derivative(x, p),             g * digamma_derivative(x, p + 1))
BACKTAPE_UNARY(logsigmoid, Real,    x, where(x > 0, 0, x) - log1p(exp(-abs(x))), g * sigmoid(-x))
BACKTAPE_UNARY(mish,       Real,    x, x * mish_gate(x),                     g * mish_slope(x, mish_gate(x)))
BACKTAPE_UNARY(hardswish,  Real,    x, where(x <= -3, 0, where(x >= 3, x, x * (x + 3) / 6)), where(x <= -3, 0, where(x >= 3, g, g * (x / 3 + 0.5))))
BACKTAPE_UNARY(leaky_relu, Tunable, x, where(x > 0, x, p * x),               where(x > 0, g, p * g))
BACKTAPE_UNARY(huber,      Tunable, x, where(abs(x) <= p, 0.5 * x * x, p * (abs(x) - 0.5 * p)),
                                                                             g * where(abs(x) <= p, x, p * sign(x)))
BACKTAPE_UNARY(elu,        Tunable, x, where(x > 0, x, p * expm1(where(x > 0, 0, x))),
                                                                             where(x > 0, g, p * g * exp(where(x > 0, 0, x))))

#ifdef BACKTAPE_BINARY
BACKTAPE_BINARY(add,         Add,     2,   _,     g,                                        _,     g)
BACKTAPE_BINARY(sub,         Sub,     2,   _,     g,                                        _,     -g)
BACKTAPE_BINARY(mul,         Mul,     2,   b,     g * b,                                    a,     g * a)
BACKTAPE_BINARY(div,         Div,     4,   b,     g / b,                                    a | b, g * (a / b / -b))
BACKTAPE_BINARY(pow,         Pow,     100, a | b, g * slope_by_base(a, b),                  a | b, g * slope_by_exponent(a, b))
BACKTAPE_BINARY(exponential, Pow,     100, _,     zero_slope(g),                            a | y, g * y * log(a))
BACKTAPE_BINARY(minimum,     Minimum, 2,   a | b, where(a > b, 0, where(a == b, g / 2, g)), a | b, where(b > a, 0, where(a == b, g / 2, g)))
BACKTAPE_BINARY(maximum,     Maximum, 2,   a | b, where(a < b, 0, where(a == b, g / 2, g)), a | b, where(b < a, 0, where(a == b, g / 2, g)))
BACKTAPE_BINARY(atan2,       Atan2,     30, a | b, g * over_squared_length(b, a, b),         a | b, g * over_squared_length(-a, a, b))
BACKTAPE_BINARY(fmod,        Fmod,      12, _,     g,                                        a | b, g * trunc(a / -b))
BACKTAPE_BINARY(remainder,   Remainder, 12, _,     g,                                        a | b, g * -floor(a / b))
BACKTAPE_BINARY(logaddexp,   LogAddExp, 30, a | b, g * share_of_first(a, b),                 a | b, g * share_of_first(b, a))
#endif
// clang-format on

#undef BACKTAPE_UNARY
#undef BACKTAPE_BINARY
