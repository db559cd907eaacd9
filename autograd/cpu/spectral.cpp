#include <backtape/autograd/cpu/product.h>
#include <backtape/autograd/cpu/spectral.h>

#include <Eigen/Core>

/// Gives Eigen's large products to the threaded tile, at the place where it would call a BLAS.
template <class Index, int kLeftOrder, bool kConjugatesLeft, int kRightOrder, bool kConjugatesRight>
struct Eigen::internal::general_matrix_matrix_product<Index, double, kLeftOrder, kConjugatesLeft, double, kRightOrder,
                                                      kConjugatesRight, Eigen::ColMajor, 1> {
  using Traits = gebp_traits<double, double>;

  static void run(Index rows, Index columns, Index depth, const double* left, Index left_stride, const double* right,
                  Index right_stride, double* result, Index /*increment*/, Index result_stride, double factor,
                  level3_blocking<double, double>& /*blocking*/, GemmParallelInfo<Index>* /*threads*/ = nullptr) {
    using backtape::kernels::Block;
    const auto transpose_of = [](const double* data, Index stride, int order) {
      const Block block{const_cast<double*>(data), stride};
      return order == ColMajor ? block : block.transposed();
    };
    const bool is_scaled = std::abs(factor) != 1;
    MatrixXd unscaled(is_scaled ? rows : 0, columns);
    backtape::kernels::multiply(backtape::kFloat64,
                                {.m = columns,
                                 .n = rows,
                                 .k = depth,
                                 .a = transpose_of(right, right_stride, kRightOrder),
                                 .b = transpose_of(left, left_stride, kLeftOrder),
                                 .c = is_scaled ? Block{unscaled.data(), rows} : Block{result, result_stride},
                                 .accumulates = !is_scaled,
                                 .subtracts = factor == -1});
    if (is_scaled)
      Map<MatrixXd, 0, OuterStride<>>(result, rows, columns, OuterStride<>(result_stride)) += factor * unscaled;
  }
};

#include <Eigen/Eigenvalues>
#include <Eigen/SVD>
#include <unsupported/Eigen/MatrixFunctions>

#pragma GCC diagnostic ignored \
    "-Wdeprecated-declarations"  // Eigen 5 prefers the options of an SVD as template arguments

namespace backtape::kernels {

using Eigen::Map, Eigen::MatrixXd, Eigen::VectorXd;

bool symmetric_eigenpairs(int64_t size, const double* a, double* values, double* vectors) {
  const MatrixXd matrix = Map<const MatrixXd>(a, size, size);
  const Eigen::SelfAdjointEigenSolver<MatrixXd> solver(
      matrix, vectors != nullptr ? Eigen::ComputeEigenvectors : Eigen::EigenvaluesOnly);
  Map<VectorXd>(values, size) = solver.eigenvalues();
  if (vectors != nullptr) Map<MatrixXd>(vectors, size, size) = solver.eigenvectors();
  return solver.info() == Eigen::Success;
}

bool singular_triples(int64_t rows, int64_t columns, const double* a, double* values, double* u, double* v) {
  const MatrixXd matrix = Map<const MatrixXd>(a, rows, columns);
  const int64_t count = std::min(rows, columns);
  const unsigned options = u != nullptr ? Eigen::ComputeThinU | Eigen::ComputeThinV : 0;
  const auto take = [&](const auto& solver) {
    if (solver.info() != Eigen::Success) return false;
    Map<VectorXd>(values, count) = solver.singularValues();
    if (u != nullptr)
      Map<MatrixXd>(u, rows, count) = solver.matrixU(), Map<MatrixXd>(v, columns, count) = solver.matrixV();
    return true;
  };
  // Eigen 3.4's divide and conquer goes wrong on rare matrices, so its answer is checked.
  const auto is_right = [&] {
    const double size = matrix.stableNorm();
    const Map<VectorXd> found(values, count);
    if (u == nullptr) return std::abs(found.stableNorm() - size) <= 1e-11 * size;
    const MatrixXd scaled = Map<MatrixXd>(u, rows, count) * found.asDiagonal();
    const MatrixXd error = matrix - scaled * Map<MatrixXd>(v, columns, count).transpose();
    return error.stableNorm() <= 1e-11 * size;
  };
  return (count >= 16 && take(Eigen::BDCSVD<MatrixXd>(matrix, options)) && is_right()) ||
         take(Eigen::JacobiSVD<MatrixXd>(matrix, options));
}

void matrix_exponential(int64_t size, const double* a, double* result) {
  const MatrixXd matrix = Map<const MatrixXd>(a, size, size);
  const MatrixXd exponential = matrix.allFinite() ? MatrixXd(matrix.exp()) : MatrixXd::Constant(size, size, NAN);
  Map<MatrixXd>(result, size, size) = exponential;
}

}  // namespace backtape::kernels
