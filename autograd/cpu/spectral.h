#pragma once

// Eigen's iterative decompositions, on gapless column-major matrices. They are slow to compile, so they exist in
// float64 and for one instruction set alone. The first two return false if they do not converge.

#include <cstdint>

namespace backtape::kernels {

/// Reads the lower triangle. `vectors` may be null.
bool symmetric_eigenpairs(std::int64_t size, const double* a, double* values, double* vectors);

/// The thin decomposition. u and v may both be null.
bool singular_triples(std::int64_t rows, std::int64_t columns, const double* a, double* values, double* u, double* v);

void matrix_exponential(std::int64_t size, const double* a, double* result);

}  // namespace backtape::kernels
