#pragma once

// What random programs are made of.

#include <backtape/autograd.h>

namespace backtape {

/// It takes and gives matrices of one shape, with at least two rows and three columns.
using RandomStep = Tensor (*)(const Tensor&, const Tensor&);

inline constexpr RandomStep kSmoothSteps[] = {
    [](const Tensor& a, const Tensor& b) { return a + b; },
    [](const Tensor& a, const Tensor& b) { return a * tanh(b); },
    [](const Tensor& a, const Tensor& b) { return a / (1 + b * b); },
    [](const Tensor& a, const Tensor& b) { return sin(a) - mean(b, 0); },
    [](const Tensor& a, const Tensor& b) { return matmul(softmax(matmul(a, b.mT()), 0), b); },
    [](const Tensor& a, const Tensor& b) { return cat({a[Slice(1)], silu(b[Slice(0, 1)])}); },
    [](const Tensor& a, const Tensor& b) { return a.mT().reshape(a.shape()) * sigmoid(logsumexp(b, 1, true)); },
    [](const Tensor& a, const Tensor& b) { return where(arange(a.size(1)) == 1, flip(a, {0}), cumsum(b, 1) / 2); },
    [](const Tensor& a, const Tensor& b) {
      Tensor copy = a.clone();
      copy[{Slice(), 0}] *= cos(b[{Slice(), 2}]);
      return copy += copy[0];
    }};

}  // namespace backtape
