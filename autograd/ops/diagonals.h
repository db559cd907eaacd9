#pragma once

// Diagonals of matrices. A positive offset names one above the main diagonal.

#include <backtape/autograd/tensor.h>

namespace backtape {

/// A view in which two axes give way to their diagonal, as the last axis.
Tensor diagonal(const Input& x, Integer offset = 0, Axis first = 0, Axis second = 1);
/// Matrices that have the last axis as a diagonal, and zeros elsewhere.
Tensor diag_embed(const Input& x, Integer offset = 0, Axis first = -2, Axis second = -1);
/// A copy of a matrix's diagonal, or a matrix with a vector as its diagonal.
Tensor diag(const Input& x, Integer offset = 0);
/// The sum of a matrix's main diagonal.
Tensor trace(const Input& x);

}  // namespace backtape
