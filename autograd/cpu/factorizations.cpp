#include <backtape/autograd/cpu/factorizations.h>
#include <backtape/autograd/cpu/product.h>
#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/parallel.h>
#include <backtape/autograd/shape.h>

#include <algorithm>
#include <numeric>

namespace backtape::kernels {
namespace {

constexpr int64_t kPanel = 16;

/// Where to halve a range: at a multiple of `step`, so that few tiles are narrow.
int64_t middle_of(int64_t size, int64_t step) { return detail::ceil_div(size, 2 * step) * step; }

/// c = a b, or c −= a b.
template <class T>
void product_into(Matrix<T> c, Matrix<T> a, Matrix<T> b, bool subtracts) {
  multiply(dtype_of<T>, {.m = c.rows,
                         .n = c.columns,
                         .k = a.columns,
                         .a = a.block(),
                         .b = b.block(),
                         .c = c.block(),
                         .accumulates = subtracts,
                         .subtracts = subtracts});
}

template <class T>
void copy_matrix(Matrix<T> to, Matrix<T> from) {
  if (to.rows * to.columns > 16) return of(dtype_of<T>).copy(to.rows, to.columns, to.block(), from.block());
  for (int64_t row = 0; row < to.rows; ++row) {
    for (int64_t column = 0; column < to.columns; ++column) to(row, column) = from(row, column);
  }
}

template <class T>
class ScratchMatrix : Scratch, public Matrix<T> {
 public:
  ScratchMatrix(int64_t height, int64_t width)
      : Scratch(height * width * int64_t{sizeof(T)}),
        Matrix<T>{static_cast<T*>(Scratch::data()), height, width, width} {}
  using Matrix<T>::data;
};

template <class T>
void substitute(Matrix<T> a, bool is_upper, bool has_unit_diagonal, Matrix<T> b) {
  if (a.rows <= kMostSubstituted) {
    if (is_upper) a = a.upside_down().mirrored(), b = b.upside_down();
    if (b.columns > 3) return of(dtype_of<T>).substitute(a.rows, b.columns, a.block(), has_unit_diagonal, b.block());
    // Parts of vectors are slower to store and load again than single numbers.
    for (int64_t i = 0; i < a.rows; ++i) {
      for (int64_t column = 0; column < b.columns; ++column) {
        T rest = b(i, column);
        for (int64_t j = 0; j < i; ++j) rest -= a(i, j) * b(j, column);
        b(i, column) = has_unit_diagonal ? rest : rest / a(i, i);
      }
    }
    return;
  }
  // The unknowns of one half are found first, and then taken out of the other half's equations.
  const int64_t size = middle_of(a.rows, kMostSubstituted);
  const int64_t rest = a.rows - size;
  const auto [first, second] = is_upper ? std::pair<int64_t, int64_t>(rest, 0) : std::pair<int64_t, int64_t>(0, size);
  const auto [known, later] = std::pair(b.part(first, 0, size, b.columns), b.part(second, 0, rest, b.columns));
  substitute(a.part(first, first, size, size), is_upper, has_unit_diagonal, known);
  product_into(later, a.part(second, first, rest, size), known, true);
  substitute(a.part(second, second, rest, rest), is_upper, has_unit_diagonal, later);
}

/// c −= aᵀ a, in the upper triangle and a little below it.
template <class T>
void subtract_gram(Matrix<T> c, Matrix<T> a) {
  constexpr int64_t kBand = 48;
  const int64_t bands = detail::ceil_div(c.rows, kBand);
  if (c.rows > 8 * kBand) {
    const int64_t half = middle_of(c.rows, kBand);
    const auto [left, right] = std::pair(a.part(0, 0, a.rows, half), a.part(0, half, a.rows, c.rows - half));
    product_into(c.part(0, half, half, right.columns), left.transposed(), right, true);
    subtract_gram(c.part(0, 0, half, half), left);
    return subtract_gram(c.part(half, half, right.columns, right.columns), right);
  }
  parallel_for(bands, product_cycles(dtype_of<T>, c.rows, c.rows, a.rows) / 2, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = (task % 2 == 0 ? task / 2 : bands - 1 - task / 2) * kBand;  // long and short ones in turn
      const int64_t height = std::min(kBand, c.rows - first);
      product_into(c.part(first, first, height, c.rows - first), a.part(0, first, a.rows, height).transposed(),
                   a.part(0, first, a.rows, c.rows - first), true);
    }
  });
}

/// Factors the columns from `first`, whose earlier ones have been taken out. Rows are swapped whole.
template <class T>
void eliminate(Matrix<T> a, int64_t first, int64_t width, int64_t* rows, int& sign) {
  const int64_t height = a.rows - first;
  if (width > kPanel) {
    const int64_t half = middle_of(width, kPanel);
    eliminate(a, first, half, rows, sign);
    const Matrix<T> beside = a.part(first, first + half, half, width - half);
    solve_triangular(a.part(first, first, half, half), false, true, beside);
    product_into(a.part(first + half, first + half, height - half, width - half),
                 a.part(first + half, first, height - half, half), beside, true);
    return eliminate(a, first + half, width - half, rows, sign);
  }
  const ScratchMatrix<T> panel(width, height);
  copy_matrix<T>(panel, a.part(first, first, height, width).transposed());
  int swaps[kPanel];
  of(dtype_of<T>).lu(height, width, panel.data, height, swaps);
  for (int64_t i = 0; i < width; ++i) {
    if (swaps[i] == i) continue;
    std::swap_ranges(&a(first + i, 0), &a(first + i, 0) + a.columns, &a(first + swaps[i], 0));
    std::swap(rows[first + i], rows[first + swaps[i]]);
    sign = -sign;
  }
  copy_matrix(a.part(first, first, height, width), panel.transposed());
}

/// Applies the reflections I − τ v vᵀ to each row of c, the first or the last first. Each row of `packed` holds a v
/// after its leading 1. Together they are I − V T Vᵀ, where (I + diag(τ) (VᵀV above its diagonal)) T = diag(τ).
template <class T>
void reflect(Matrix<T> packed, const T* factors, bool backwards, Matrix<T> c) {
  const int64_t count = packed.rows;
  if (c.rows == 0) return;
  const ScratchMatrix<T> vectors(count, packed.columns);
  const ScratchMatrix<T> overlaps(count, count);
  const ScratchMatrix<T> mixing(count, count);
  copy_matrix<T>(vectors, packed);
  for (int64_t i = 0; i < count; ++i) std::fill_n(&vectors(i, 0), i, T{0}), vectors(i, i) = 1;
  product_into<T>(overlaps, vectors, vectors.transposed(), false);
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < count; ++j) overlaps(i, j) *= factors[i], mixing(i, j) = i == j ? factors[i] : 0;
  }
  substitute<T>(overlaps, true, true, mixing);
  const ScratchMatrix<T> along(c.rows, count);
  const ScratchMatrix<T> mixed(c.rows, count);
  product_into<T>(along, c, vectors.transposed(), false);
  product_into<T>(mixed, along, backwards ? mixing.transposed() : Matrix<T>(mixing), false);
  product_into<T>(c, mixed, vectors, true);
}

constexpr int64_t kReflections = 96;  // that are applied at once

/// Finds the reflections of the first `count` rows, and applies them to the others.
template <class T>
void triangulate(Matrix<T> a, int64_t count, T* factors) {
  if (a.rows <= kPanel) return of(dtype_of<T>).householder(a.columns, a.rows, a.data, a.row_stride, factors);
  const int64_t step = a.rows > kReflections ? kReflections : kPanel;
  for (int64_t first = 0; first < count; first += step) {
    const int64_t size = std::min(step, count - first);
    const Matrix<T> panel = a.part(first, first, size, a.columns - first);
    triangulate(panel, size, factors + first);
    reflect(panel, factors + first, false, a.part(first + size, first, a.rows - first - size, panel.columns));
  }
}

}  // namespace

template <class T>
void solve_triangular(Matrix<T> a, bool is_upper, bool has_unit_diagonal, Matrix<T> b) {
  if (b.rows == 0) return;
  // A thread takes a band of columns through the whole substitution, which keeps them in its cache.
  constexpr int64_t kBand = 512 / sizeof(T);
  if (b.rows <= kMostSubstituted && b.columns <= kBand) return substitute(a, is_upper, has_unit_diagonal, b);
  parallel_for(detail::ceil_div(b.columns, kBand), product_cycles(dtype_of<T>, a.rows, b.columns, a.rows) / 2,
               [&](int64_t begin, int64_t end) {
                 for (int64_t first = begin * kBand; first < std::min(end * kBand, b.columns); first += kBand) {
                   const Matrix<T> band = b.part(0, first, b.rows, std::min(kBand, b.columns - first));
                   if (band.columns == b.row_stride || b.rows <= kMostSubstituted) {
                     substitute(a, is_upper, has_unit_diagonal, band);
                     continue;
                   }
                   const ScratchMatrix<T> compact(band.rows, band.columns);
                   copy_matrix<T>(compact, band);
                   substitute<T>(a, is_upper, has_unit_diagonal, compact);
                   copy_matrix<T>(band, compact);
                 }
               });
}

template <class T>
bool cholesky(Matrix<T> a) {
  if (a.rows <= kPanel) return of(dtype_of<T>).cholesky(a.rows, a.data, a.row_stride);
  const int64_t half = middle_of(a.rows, kPanel);
  const int64_t rest = a.rows - half;
  if (!cholesky(a.part(0, 0, half, half))) return false;
  solve_triangular(a.part(0, 0, half, half).transposed(), false, false, a.part(0, half, half, rest));
  subtract_gram(a.part(half, half, rest, rest), a.part(0, half, half, rest));
  return cholesky(a.part(half, half, rest, rest));
}

template <class T>
int lu(Matrix<T> a, int64_t* rows) {
  std::iota(rows, rows + a.rows, 0);
  int sign = 1;
  if (a.rows > 0) eliminate(a, 0, a.columns, rows, sign);
  return sign;
}

template <class T>
void qr(Matrix<T> a, Matrix<T> q) {
  const int64_t count = q.rows;
  if (count == 0) return;
  const ScratchMatrix<T> factors(1, count);
  triangulate(a, count, factors.data);
  for (int64_t i = 0; i < count; ++i) std::fill_n(&q(i, 0), q.columns, T{0}), q(i, i) = 1;
  for (int64_t first = (count - 1) / kReflections * kReflections; first >= 0; first -= kReflections) {
    reflect(a.part(first, first, std::min(kReflections, count - first), a.columns - first), factors.data + first, true,
            q.part(first, first, count - first, q.columns - first));
  }
}

template void solve_triangular(Matrix<float>, bool, bool, Matrix<float>);
template bool cholesky(Matrix<float>);
template int lu(Matrix<float>, int64_t*);
template void qr(Matrix<float>, Matrix<float>);
template void solve_triangular(Matrix<double>, bool, bool, Matrix<double>);
template bool cholesky(Matrix<double>);
template int lu(Matrix<double>, int64_t*);
template void qr(Matrix<double>, Matrix<double>);

}  // namespace backtape::kernels
