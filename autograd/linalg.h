#pragma once

// Decompositions and solvers. Each takes float matrices on the last two axes; any axes before those are a batch, which
// broadcasts.

#include <backtape/autograd/tensor.h>

namespace backtape::linalg {

/// A matrix is singular, not positive definite, or not finite. The message names its place in the batch.
class LinAlgError : public Error {
 public:
  using Error::Error;
};

/// Which triangle holds a factor, or a symmetric matrix. The other is not read.
struct TriangleOptions {
  bool upper = false;
};

/// The lower L with L Lᵀ = a, or the upper U with Uᵀ U = a. The gradient is symmetric.
Tensor cholesky(const Input& a, TriangleOptions options = {});
/// The x with a x = b, given a's Cholesky factor.
Tensor cholesky_solve(const Input& b, const Tensor& factor, TriangleOptions options = {});

/// The x with a x = b. b is a vector only if it has one axis.
Tensor solve(const Input& a, const Tensor& b);

/// For `solve_triangular`. The triangle must be named.
struct TriangularOptions {
  Flag upper;
  bool left = true;            ///< Otherwise it solves x a = b.
  bool unitriangular = false;  ///< The diagonal is not read, and counts as ones.
};
Tensor solve_triangular(const Input& a, const Tensor& b, TriangularOptions options);

/// The inverse and the determinant.
Tensor inv(const Input& a);
Tensor det(const Input& a);

/// The determinant as its sign and the logarithm of its size, which cannot overflow.
struct SignAndLog {
  Tensor sign;
  Tensor logabsdet;
};
SignAndLog slogdet(const Input& a);

/// a = Q R, with orthonormal columns in Q, as many as a's shorter side has, and an upper triangle in R.
struct QR {
  Tensor Q;
  Tensor R;
};
QR qr(const Input& a);

/// Of a symmetric matrix, in rising order, with a vector in each column. Where a value repeats its vectors have no
/// derivative, so a gradient that reaches one of them is NaN. The same holds for `svd`.
struct Eigenpairs {
  Tensor eigenvalues;
  Tensor eigenvectors;
};
Eigenpairs eigh(const Input& a, TriangleOptions options = {});
Tensor eigvalsh(const Input& a, TriangleOptions options = {});

/// The thin decomposition a = U diag(S) Vh, with S in falling order.
struct SVD {
  Tensor U;
  Tensor S;
  Tensor Vh;
};
SVD svd(const Input& a);
Tensor svdvals(const Input& a);

/// The pseudo-inverse. Singular values up to `rtol` times the largest count as 0; by default that is the type's eps
/// times the longer side.
Tensor pinv(const Input& a, std::optional<double> rtol = {});
/// The x that minimizes ‖a x − b‖, and of several the shortest.
Tensor lstsq(const Input& a, const Tensor& b, std::optional<double> rtol = {});

/// The exponential of a square matrix.
Tensor matrix_exp(const Input& a);

/// The norm "fro" or "nuc", or that of the order ±1, ±2 or ±INFINITY.
Tensor matrix_norm(const Input& a, std::string_view order = "fro");
Tensor matrix_norm(const Input& a, double order);

}  // namespace backtape::linalg
