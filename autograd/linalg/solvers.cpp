// Cholesky's factorization, and the solvers of square systems.

#include <backtape/autograd/linalg/matrices.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace backtape {
namespace {

using namespace detail;
using kernels::Matrix;

struct SolveTriangular : OverMatrices {
  static constexpr kinds::Other kind{"solve_triangular", kFirst | kResult, kFirst};
  bool is_upper;
  bool has_unit_diagonal;

  Tensor run(const Tensor& a, const Tensor& b) const {
    Tensor x = row_major_copy(b);
    for_each_matrix(a, b.size(-1), "is singular", [&]<class T>(int64_t i) {
      const Matrix<T> triangle = matrix_at<T>(a, i);
      for (int64_t k = 0; k < triangle.rows && !has_unit_diagonal; ++k) {
        if (triangle(k, k) == 0) return false;
      }
      return kernels::solve_triangular(triangle, is_upper, has_unit_diagonal, matrix_at<T>(x, i)), true;
    });
    return x;
  }
  void backward(ReverseStep& step) const {
    const Tensor by_b = dispatch(SolveTriangular{{}, !is_upper, has_unit_diagonal}, step.input(0).mT(), step.grad());
    if (step.needs(0)) {
      const Tensor by_a = matmul(-by_b, step.value(0).mT());
      step.give(0, is_upper ? triu(by_a, has_unit_diagonal ? 1 : 0) : tril(by_a, has_unit_diagonal ? -1 : 0));
    }
    step.give(1, by_b);
  }
  auto attributes() const { return std::tie(is_upper, has_unit_diagonal); }
};

/// The lower triangle of aᵀ b, for a lower triangular a. Bands of rows leave out most of what is 0 or not wanted.
Tensor lower_of_product(const Tensor& a, const Tensor& b) {
  constexpr int64_t kBand = 96;
  const int64_t size = a.size(-1);
  if (size <= kBand) return tril(matmul(a.mT(), b));
  pool::Vector<Tensor> bands;
  for (int64_t first = 0; first < size; first += kBand) {
    const int64_t end = std::min(first + kBand, size);
    const Tensor band =
        matmul(a[{Ellipsis, Slice(first), Slice(first, end)}].mT(), b[{Ellipsis, Slice(first), Slice(0, end)}]);
    bands.push_back(pad(tril(band, first), {0, size - end}));
  }
  return cat(bands, -2);
}

/// Reads the upper triangle, and gives U.
struct Cholesky : OverMatrices {
  static constexpr kinds::Other kind{"cholesky", kResult};

  static Tensor run(const Tensor& a) {
    Tensor factors = row_major_copy(a);
    for_each_matrix(a, a.size(-1), "is not positive definite", [&]<class T>(int64_t i) {
      const Matrix<T> u = matrix_at<T>(factors, i);
      bool is_definite = kernels::cholesky(u);
      for (int64_t k = 0; k < u.rows; ++k) is_definite &= std::isfinite(u(k, k)), std::fill_n(&u(k, 0), k, T{0});
      return is_definite;
    });
    return factors;
  }
  /// With P the lower triangle of Lᵀ g, it is L⁻ᵀ (P + Pᵀ − diag P) L⁻¹ / 2.
  static void backward(ReverseStep& step) {
    const Tensor u = step.value(0);
    const Tensor lower = lower_of_product(u.mT(), triu(step.grad()).mT());
    const SolveTriangular solve{{}, true, false};
    const Tensor half = dispatch(solve, u, lower + tril(lower, -1).mT());
    // Rounding leaves the second solution a little out of symmetry.
    const Tensor whole = dispatch(solve, u, half.mT());
    step.give(0, 0.25 * (whole + whole.mT()));
  }
};

/// Whether a pivot is no larger than the rounding of what was subtracted from it.
template <class T>
bool has_lost_a_pivot(Matrix<T> packed) {
  constexpr int64_t kBand = 16;  // a band of columns is read row by row
  for (int64_t first = 0; first < packed.rows; first += kBand) {
    const int64_t end = std::min(first + kBand, packed.rows);
    T subtracted[kBand] = {};
    for (int64_t j = 0; j < end; ++j) {
      for (int64_t k = std::max(first, j + 1); k < end; ++k)
        subtracted[k - first] += std::abs(packed(k, j) * packed(j, k));
    }
    for (int64_t k = first; k < end; ++k) {
      const T pivot = std::abs(packed(k, k));
      if (pivot <= std::numeric_limits<T>::epsilon() * subtracted[k - first] && std::isfinite(pivot)) return true;
    }
  }
  return false;
}

struct Lu : OverMatrices {
  static constexpr kinds::Constant kind{"lu"};

  static Values run(const Tensor& a) {
    const Values out = {row_major_copy(a), allocate(a.shape().without(-1), kInt64), allocate(batch_of(a), a.dtype()),
                        allocate(batch_of(a), kBool)};
    for_each_matrix(a, a.size(-1), "", [&]<class T>(int64_t i) {
      const Matrix<T> packed = matrix_at<T>(out[0], i);
      data<T>(out[2])[i] = static_cast<T>(kernels::lu(packed, data<int64_t>(out[1]) + i * packed.rows));
      data<bool>(out[3])[i] = has_lost_a_pivot(packed);
      return true;
    });
    return out;
  }
};

/// Takes a, b, and then a's factors.
struct Solve : OverMatrices {
  static constexpr kinds::Other kind{"solve", kInputs | kResult};
  bool is_transposed;

  Tensor run(const Tensor& /*a*/, const Tensor& b, const Tensor& packed, const Tensor& rows,
             const Tensor& is_singular) const {
    const auto [order, faults] = std::pair(row_major(rows), row_major(is_singular));
    const Tensor given = is_transposed ? row_major_copy(b) : b;
    Tensor x = allocate(b.shape(), b.dtype());
    for_each_matrix(packed, b.size(-1), "is singular", [&]<class T>(int64_t i) {
      if (data<bool>(faults)[i]) return false;
      const auto [from, to] = std::pair(matrix_at<T>(given, i), matrix_at<T>(x, i));
      const Matrix<T> factors = is_transposed ? matrix_at<T>(packed, i).transposed() : matrix_at<T>(packed, i);
      const auto move_rows = [&, from = from, to = to] {
        for (int64_t k = 0; k < to.rows; ++k) {
          const int64_t row = data<int64_t>(order)[i * to.rows + k];
          for (int64_t j = 0; j < to.columns; ++j) to(is_transposed ? row : k, j) = from(is_transposed ? k : row, j);
        }
      };
      if (!is_transposed) move_rows();
      kernels::solve_triangular(factors, false, !is_transposed, is_transposed ? from : to);
      kernels::solve_triangular(factors, true, is_transposed, is_transposed ? from : to);
      if (is_transposed) move_rows();
      return true;
    });
    return x;
  }
  void backward(ReverseStep& step) const {
    const Tensor by_b =
        dispatch(Solve{{}, !is_transposed}, step.input(0), step.grad(), step.input(2), step.input(3), step.input(4));
    if (step.needs(0))
      step.give(0, is_transposed ? matmul(step.value(0), -by_b.mT()) : matmul(-by_b, step.value(0).mT()));
    step.give(1, by_b);
  }
  auto attributes() const { return std::tie(is_transposed); }
};

Tensor solve_with(const Tensor& a, const LuFactors& factors, const Tensor& b) {
  return dispatch(Solve{{}, false}, a, b, factors.packed, factors.rows, factors.is_singular);
}

}  // namespace

void detail::fail_at(const Tensor& matrices, int64_t index, const char* fault) {
  const Shape batch = batch_of(matrices);
  Shape place = batch;
  for (int64_t axis = batch.size(); axis-- > 0; index /= batch[axis]) place[axis] = index % batch[axis];
  throw linalg::LinAlgError(
      with_op_and_line(batch.empty() ? fmt::format("the {} matrix {}", matrices.shape(), fault)
                                     : fmt::format("matrix {} of the batch {} {}", place, matrices.shape(), fault)));
}

Tensor detail::for_right_sides(const Tensor& a, const Tensor& b,
                               const std::function<Tensor(const Tensor&, const Tensor&)>& solver) {
  require_same_floating(a, b);
  require(b.dim() > 0 && b.size(b.dim() == 1 ? 0 : -2) == a.size(-2), "the matrix {} does not fit a right side of {}",
          a.shape(), b.shape());
  if (b.dim() == 1) return for_right_sides(a, b.unsqueeze(1), solver).squeeze(-1);
  if (a.dim() == 2 && b.dim() > 2) {
    const Tensor columns = movedim(b, -2, 0);
    return movedim(solver(a, columns.flatten(1)).unflatten(1, columns.shape().without(0)), 0, -2);
  }
  const Shape batch = broadcast_shapes(batch_of(a), batch_of(b));
  const auto whole = [&](const Tensor& x) {
    return batch_of(x) == batch ? x : x.expand(joined(batch, {x.size(-2), x.size(-1)}));
  };
  return solver(whole(a), whole(b));
}

detail::LuFactors::LuFactors(const Tensor& a) {
  const Values values = dispatch(Lu{}, a);
  std::tie(packed, rows, sign, is_singular) = std::tie(values[0], values[1], values[2], values[3]);
}

Tensor detail::inverse_from(const Tensor& a, const LuFactors& factors) {
  return solve_with(a, factors, identity_for(a).expand(a.shape()));
}

Tensor linalg::cholesky(const Input& a, TriangleOptions options) {
  const OpScope scope("cholesky", a.where);
  require_square(a);
  return options.upper ? dispatch(Cholesky{}, a) : dispatch(Cholesky{}, a.mT()).mT();
}

Tensor linalg::solve_triangular(const Input& a, const Tensor& b, TriangularOptions options) {
  const OpScope scope("solve_triangular", a.where);
  require_square(a);
  if (!options.left) {
    const Tensor x = solve_triangular(a.mT(), b.dim() > 1 ? b.mT() : b, {!options.upper, true, options.unitriangular});
    return b.dim() > 1 ? x.mT() : x;
  }
  const SolveTriangular op{{}, options.upper, options.unitriangular};
  return for_right_sides(a, b, [&](const Tensor& left, const Tensor& right) { return dispatch(op, left, right); });
}

Tensor linalg::cholesky_solve(const Input& b, const Tensor& factor, TriangleOptions options) {
  const OpScope scope("cholesky_solve", b.where);
  require_square(factor);
  return for_right_sides(options.upper ? factor.mT() : factor, b, [](const Tensor& lower, const Tensor& right) {
    return solve_triangular(lower.mT(), solve_triangular(lower, right, {false}), {true});
  });
}

Tensor linalg::solve(const Input& a, const Tensor& b) {
  const OpScope scope("solve", a.where);
  require_square(a);
  return for_right_sides(
      a, b, [](const Tensor& left, const Tensor& right) { return solve_with(left, LuFactors(left), right); });
}

Tensor linalg::inv(const Input& a) {
  const OpScope scope("inv", a.where);
  require_square(a);
  return inverse_from(a, LuFactors(a));
}

}  // namespace backtape
