#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// The matrix product, for vectors, matrices and broadcast batches of them, as in NumPy.
Tensor matmul(const Input& a, const Tensor& b);

/// x[..., in] times weight[out, in] transposed, plus the optional bias[out], in one pass.
Tensor linear(const Input& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace backtape
