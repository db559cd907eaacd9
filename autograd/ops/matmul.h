#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// The matrix product, for vectors, matrices and broadcast batches of them, as in NumPy.
Tensor matmul(const Input& a, const Tensor& b);

/// x[..., in] times weight[out, in] transposed, plus the optional bias[out], in one pass.
Tensor linear(const Input& x, const Tensor& weight, const Tensor& bias = {});

/// The inner and the outer product of two vectors.
Tensor dot(const Input& a, const Tensor& b);
Tensor outer(const Input& a, const Tensor& b);
/// The cross product of vectors of three elements along an axis.
Tensor cross(const Input& a, const Tensor& b, Axis axis = -1);
/// The Kronecker product: a copy of b for each element of a, times that.
Tensor kron(const Input& a, const Tensor& b);

/// A sum of products in Einstein's notation, such as "bij,bjk->bik". "..." stands for further axes, which broadcast.
/// Without an arrow, the result has those and then the letters that occur once, in alphabetical order.
Tensor einsum(std::string_view equation, ArrayRef<Tensor> operands, Location where = Location::current());

/// The p-norm of the difference between each row of a[..., m, width] and each of b[..., n, width].
Tensor cdist(const Input& a, const Tensor& b, double p = 2);

}  // namespace backtape
