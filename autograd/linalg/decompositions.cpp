// QR, the spectral decompositions, and the functions of matrices that rest on them.

#include <backtape/autograd/cpu/spectral.h>
#include <backtape/autograd/linalg/matrices.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace backtape {
namespace {

using namespace detail;
using kernels::Matrix;

/// For matrices that are not wide.
struct Qr : OverMatrices {
  static constexpr kinds::Other kind{"qr", kResult | kResiduals};

  static Values run(const Tensor& a) {
    const Tensor work = row_major_copy(a.mT());
    const Tensor q = allocate(work.shape(), a.dtype());
    Tensor r = allocate(a.shape().with(-2, a.size(-1)), a.dtype());
    for_each_matrix(a, a.size(-1), "", [&]<class T>(int64_t i) {
      const auto [columns, upper] = std::pair(matrix_at<T>(work, i), matrix_at<T>(r, i));
      // Each column is scaled by a power of two, so that its squares neither overflow nor vanish.
      pool::Vector<T> scales(columns.rows, 1);
      for (int64_t j = 0; j < columns.rows; ++j) {
        T largest = 0;
        for (const T element : std::span(&columns(j, 0), columns.columns))
          largest = std::max(largest, std::abs(element));
        if ((largest > 1e-6 && largest < 1e6) || !std::isnormal(largest)) continue;
        scales[j] = std::ldexp(T{1}, std::ilogb(largest));
        for (T& element : std::span(&columns(j, 0), columns.columns)) element /= scales[j];
      }
      kernels::qr(columns, matrix_at<T>(q, i));
      for (int64_t j = 0; j < upper.rows; ++j) {
        for (int64_t k = 0; k < upper.rows; ++k) upper(j, k) = k <= j ? columns(j, k) * scales[j] : 0;
      }
      return true;
    });
    return {alias(q.mT()), alias(r.mT())};
  }
  static void backward(ReverseStep& step) {
    const auto [q, r] = std::pair(step.value(0), step.value(1));
    Tensor inner = step.has_grad(1) ? matmul(r, step.grad(1).mT()) : lazy_zeros(r.shape(), r.dtype());
    if (step.has_grad(0)) inner = inner - matmul(step.grad(0).mT(), q);
    const Tensor turned = matmul(q, tril(inner) + tril(inner, -1).mT());
    step.give(0, linalg::solve_triangular(r, (step.has_grad(0) ? turned + step.grad(0) : turned).mT(), {true}).mT());
  }
};

/// In float64 and column-major, as the kernels take it.
Tensor for_eigen(const Tensor& a) {
  Tensor columns = allocate(a.mT().shape(), kFloat64);
  copy_into(columns, a.mT());
  return columns;
}

double* start_of(const Tensor& x, int64_t index, int64_t axes) {
  return x.defined() ? data<double>(x) + index * x.shape().part(x.dim() - axes, x.dim()).numel() : nullptr;
}

bool is_finite_matrix(Matrix<double> a, bool has_upper_only) {
  for (int64_t row = 0; row < a.rows; ++row) {
    if (!std::all_of(&a(row, has_upper_only ? row : 0), &a(row, 0) + a.columns,
                     [](double x) { return std::isfinite(x); }))
      return false;
  }
  return true;
}

/// x over the gaps between values. A pair of vectors that no gradient has reached counts for nothing, even if its gap
/// is 0.
Tensor over_gaps(const Tensor& x, const Tensor& gaps, const Tensor& is_reached) {
  const Tensor counts = (is_reached.unsqueeze(-1) || is_reached.unsqueeze(-2)) && identity_for(x) == 0;
  return x / where(gaps == 0 && !counts, INFINITY, gaps);
}

/// Reads the lower triangle.
struct Eigh : OverMatrices {
  static constexpr kinds::Other kind{"eigh", kResult | kResiduals};
  bool has_vectors;

  Values run(const Tensor& a) const {
    const Tensor columns = for_eigen(a);
    const Tensor values = allocate(a.shape().without(-1), kFloat64);
    const Tensor vectors = has_vectors ? allocate(a.shape(), kFloat64) : Tensor();
    for_each_matrix(a, 40 * a.size(-1), "is not finite, or its eigenvalues did not converge", [&]<class>(int64_t i) {
      return a.numel() == 0 || (is_finite_matrix(matrix_at<double>(columns, i), true) &&
                                kernels::symmetric_eigenpairs(a.size(-1), start_of(columns, i, 2),
                                                              start_of(values, i, 1), start_of(vectors, i, 2)));
    });
    if (!has_vectors) return {values.to(a.dtype())};
    return {values.to(a.dtype()), alias(vectors.to(a.dtype()).mT())};
  }
  static void backward(ReverseStep& step) {
    const auto [values, vectors] = std::pair(step.value(0), step.value(1));
    Tensor half = vectors * step.grad(0).unsqueeze(-2);
    if (step.has_grad(1)) {
      const Tensor turns = matmul(vectors.mT(), step.grad(1));
      const Tensor gaps = values.unsqueeze(-2) - values.unsqueeze(-1);
      half = half + matmul(vectors, over_gaps(0.5 * (turns - turns.mT()), gaps, any(step.grad(1) != 0, -2)));
    }
    step.give(0, matmul(half, vectors.mT()));
  }
  auto attributes() const { return std::tie(has_vectors); }
};

/// Gives S, and perhaps U and V.
struct Svd : OverMatrices {
  static constexpr kinds::Other kind{"svd", kResult | kResiduals};
  bool has_vectors;

  Values run(const Tensor& a) const {
    const int64_t count = std::min(a.size(-2), a.size(-1));
    const Tensor columns = for_eigen(a);
    const Tensor s = allocate(joined(batch_of(a), {count}), kFloat64);
    const auto vectors = [&](int64_t length) {
      return has_vectors ? allocate(joined(batch_of(a), {count, length}), kFloat64) : Tensor();
    };
    const Tensor u = vectors(a.size(-2));
    const Tensor v = vectors(a.size(-1));
    for_each_matrix(a, 80 * count, "is not finite, or its singular values did not converge", [&]<class>(int64_t i) {
      return count == 0 || (is_finite_matrix(matrix_at<double>(columns, i), false) &&
                            kernels::singular_triples(a.size(-2), a.size(-1), start_of(columns, i, 2),
                                                      start_of(s, i, 1), start_of(u, i, 2), start_of(v, i, 2)));
    });
    if (!has_vectors) return {s.to(a.dtype())};
    return {s.to(a.dtype()), alias(u.to(a.dtype()).mT()), alias(v.to(a.dtype()).mT())};
  }
  static void backward(ReverseStep& step) {
    const auto [s, u, v] = std::tuple(step.value(0).unsqueeze(-2), step.value(1), step.value(2));
    Tensor half = u * step.grad(0).unsqueeze(-2);
    if (!step.has_grad(1) && !step.has_grad(2)) return step.give(0, matmul(half, v.mT()));
    const auto [by_u, by_v] = std::pair(step.grad(1), step.grad(2));
    const Tensor is_reached = any(by_u != 0, -2) || any(by_v != 0, -2);
    const auto [left, right] = std::pair(matmul(u.mT(), by_u), matmul(v.mT(), by_v));
    const auto skew = [](const Tensor& x) { return 0.5 * (x - x.mT()); };
    half = half + matmul(u, over_gaps(skew(left + right), s - s.mT(), is_reached) +
                                over_gaps(skew(left - right), s + s.mT(), is_reached));
    // On the longer side, the vectors can also turn out of the space that they span.
    const Tensor divisors = where(s == 0 && !is_reached.unsqueeze(-2), INFINITY, s);
    if (u.size(-2) > v.size(-2)) half = half + (by_u - matmul(u, left)) / divisors;
    const Tensor within = matmul(half, v.mT());
    step.give(0, v.size(-2) > u.size(-2) ? within + matmul(u, ((by_v - matmul(v, right)) / divisors).mT()) : within);
  }
  auto attributes() const { return std::tie(has_vectors); }
};

/// For matrices that are not wide. Its derivative is that at a constant rank.
struct PseudoInverse : OverMatrices {
  static constexpr kinds::Other kind{"pinv", kFirst | kResult};
  double rtol;

  /// QR is many times quicker than the SVD, and serves where it shows that no singular value is near the cut.
  Tensor run(const Tensor& given) const {
    const Tensor a = given.to(kFloat64);
    if (a.numel() == 0) return allocate(a.mT().shape(), given.dtype());
    const auto [q, r] = linalg::qr(a);
    const Tensor is_regular = all(abs(diagonal(r, 0, -2, -1)) > 0, -1);
    const Tensor quick = linalg::solve_triangular(where(for_matrices(is_regular), r, identity_for(r)), q.mT(), {true});
    const Tensor is_safe =
        is_regular && linalg::matrix_norm(r) * linalg::matrix_norm(quick) * std::max(rtol, DBL_EPSILON) < 1;
    if (all(is_safe).item<bool>()) return quick.to(given.dtype());
    const auto [u, s, vh] = linalg::svd(a);
    const Tensor inverses = where(s > rtol * narrow(s, -1, 0, 1), 1 / s, 0);
    return where(for_matrices(is_safe), quick, matmul(vh.mT() * inverses.unsqueeze(-2), u.mT())).to(given.dtype());
  }
  static void backward(ReverseStep& step) {
    const auto [a, p, g] = std::tuple(step.input(0), step.value(0), step.grad());
    const Tensor beyond_range = matmul(g.mT(), matmul(p, p.mT()));
    const Tensor inner = matmul(p, g.mT());
    const Tensor in_null_space = inner - matmul(inner, matmul(p, a));
    step.give(0, matmul(p.mT(), in_null_space - inner.mT()) + beyond_range - matmul(a, matmul(p, beyond_range)));
  }
  auto attributes() const { return std::tie(rtol); }
};

struct MatrixExp : OverMatrices {
  static constexpr kinds::Other kind{"matrix_exp", kFirst};

  static Tensor run(const Tensor& a) {
    const Tensor rows = row_major(a.to(kFloat64));  // the exponential of a transpose is the transpose of it
    const Tensor result = allocate(a.shape(), kFloat64);
    for_each_matrix(a, 40 * a.size(-1), "", [&]<class>(int64_t i) {
      if (a.numel() > 0) kernels::matrix_exponential(a.size(-1), start_of(rows, i, 2), start_of(result, i, 2));
      return true;
    });
    return result.to(a.dtype());
  }
  /// It is the top right of the exponential of [[aᵀ, g], [0, aᵀ]], and linear in g, which is scaled so as to cost no
  /// accuracy.
  static void backward(ReverseStep& step) {
    const Tensor turned = step.input(0).mT();
    const Tensor size = norm(step.grad().detach(), 1, {-2, -1}, true);
    const Tensor scale = where(size > 0, size, 1);
    const Tensor whole = cat(
        {cat({turned, step.grad() / scale}, -1), cat({lazy_zeros(turned.shape(), turned.dtype()), turned}, -1)}, -2);
    step.give(0, dispatch(MatrixExp{}, whole)[{Ellipsis, Slice(0, turned.size(-1)), Slice(turned.size(-1))}] * scale);
  }
};

}  // namespace

linalg::QR linalg::qr(const Input& a) {
  const OpScope scope("qr", a.where);
  require_matrices(a);
  const int64_t rows = a.size(-2);
  const Values factors = dispatch(Qr{}, a.size(-1) > rows ? slice(a, -1, 0, rows) : Tensor(a));
  if (a.size(-1) <= rows) return {factors[0], factors[1]};
  return {factors[0], cat({factors[1], matmul(factors[0].mT(), slice(a, -1, rows))}, -1)};
}

linalg::Eigenpairs linalg::eigh(const Input& a, TriangleOptions options) {
  const OpScope scope("eigh", a.where);
  require_square(a);
  const Values pairs = dispatch(Eigh{{}, true}, options.upper ? a.mT() : Tensor(a));
  return {pairs[0], pairs[1]};
}

Tensor linalg::eigvalsh(const Input& a, TriangleOptions options) {
  const OpScope scope("eigvalsh", a.where);
  require_square(a);
  return dispatch(Eigh{{}, is_differentiated(a)}, options.upper ? a.mT() : Tensor(a))[0];
}

linalg::SVD linalg::svd(const Input& a) {
  const OpScope scope("svd", a.where);
  require_matrices(a);
  const Values parts = dispatch(Svd{{}, true}, a);
  return {parts[1], parts[0], parts[2].mT()};
}

Tensor linalg::svdvals(const Input& a) {
  const OpScope scope("svdvals", a.where);
  require_matrices(a);
  return dispatch(Svd{{}, is_differentiated(a)}, a)[0];
}

Tensor linalg::pinv(const Input& a, std::optional<double> rtol) {
  const OpScope scope("pinv", a.where);
  require_matrices(a);
  require(rtol.value_or(0) >= 0, "rtol must not be negative, and is {}", rtol.value_or(0));
  const double eps = a.dtype() == kFloat32 ? FLT_EPSILON : DBL_EPSILON;
  const PseudoInverse op{{}, rtol.value_or(eps * static_cast<double>(std::max(a.size(-2), a.size(-1))))};
  return a.size(-1) > a.size(-2) ? dispatch(op, a.mT()).mT() : dispatch(op, a);
}

Tensor linalg::lstsq(const Input& a, const Tensor& b, std::optional<double> rtol) {
  const OpScope scope("lstsq", a.where);
  require_matrices(a);
  return for_right_sides(a, b, [&](const Tensor& left, const Tensor& right) {
    // A second pass solves for what rounding has left.
    const Tensor inverse = pinv(left, rtol);
    const Tensor rough = matmul(inverse, right);
    return rough + matmul(inverse, right - matmul(left, rough)).detach();
  });
}

Tensor linalg::matrix_exp(const Input& a) {
  const OpScope scope("matrix_exp", a.where);
  require_square(a);
  return dispatch(MatrixExp{}, a);
}

Tensor linalg::matrix_norm(const Input& a, std::string_view order) {
  const OpScope scope("matrix_norm", a.where);
  require_matrices(a);
  require(order == "fro" || order == "nuc", R"(the norm is "fro", "nuc" or a number, not "{}")", order);
  return order == "fro" ? norm(a, 2, {-2, -1}) : sum(svdvals(a), -1);
}

Tensor linalg::matrix_norm(const Input& a, double order) {
  const OpScope scope("matrix_norm", a.where);
  require_matrices(a);
  const double size = std::abs(order);
  require(size == 1 || size == 2 || std::isinf(size), "the order is ±1, ±2 or ±infinity, not {}", order);
  const Tensor candidates = size == 2 ? svdvals(a) : sum(abs(a), size == 1 ? -2 : -1);
  if (candidates.size(-1) == 0) return sum(candidates, -1);
  return order > 0 ? amax(candidates, -1) : amin(candidates, -1);
}

}  // namespace backtape
