#pragma once

// Factorizations of one matrix, in place. Each cuts it into narrow panels for Eigen, and leaves the rest, which is
// nearly all the work, to the threaded tile.

#include <backtape/autograd/cpu/table.h>

namespace backtape::kernels {

/// A matrix in memory. One that is written to has adjacent columns.
template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns, row_stride;
  int64_t column_stride = 1;

  T& operator()(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
  Matrix part(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {data + row * row_stride + column * column_stride, height, width, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  /// With the rows, or the columns, in reverse order.
  Matrix upside_down() const { return {&(*this)(rows - 1, 0), rows, columns, -row_stride, column_stride}; }
  Matrix mirrored() const { return transposed().upside_down().transposed(); }
  Block block() const { return {data, row_stride, column_stride}; }
};

/// Overwrites b with the x of a x = b.
template <class T>
void solve_triangular(Matrix<T> a, bool is_upper, bool has_unit_diagonal, Matrix<T> b);

/// Overwrites the upper triangle with the U of Uᵀ U, and spoils the lower. Returns false if a pivot is not positive.
template <class T>
bool cholesky(Matrix<T> a);

/// Leaves U, and below it L without its diagonal of ones. Their product has the rows that `rows` then lists. Returns
/// the sign of that permutation.
template <class T>
int lu(Matrix<T> a, int64_t* rows);

/// Takes a matrix's transpose, and leaves Rᵀ on and below the diagonal. It fills `q` with Qᵀ.
template <class T>
void qr(Matrix<T> a, Matrix<T> q);

}  // namespace backtape::kernels
