// A determinant is a polynomial, so it has all its derivatives at singular matrices too.

#include <backtape/autograd/linalg/matrices.h>

#include <cmath>

namespace backtape {
namespace {

using namespace detail;

/// The product of U's diagonal and the sign. Its exponent is kept apart, so that it overflows only if the whole does.
Tensor determinant_from(const Tensor& packed, const Tensor& sign) {
  Tensor result = row_major_copy(sign);
  for_each_matrix(packed, 0, "", [&]<class T>(int64_t i) {
    const kernels::Matrix<T> u = matrix_at<T>(packed, i);
    double fraction = data<T>(result)[i];
    int exponent = 0;
    for (int64_t k = 0; k < u.rows; ++k) {
      int more = 0;
      fraction *= u(k, k);
      if (std::same_as<T, double> || std::abs(fraction) < 0x1p-500 || std::abs(fraction) > 0x1p500)
        fraction = std::frexp(fraction, &more);
      exponent += std::isfinite(fraction) ? more : 0;
    }
    data<T>(result)[i] = static_cast<T>(exponent == 0 ? fraction : std::ldexp(fraction, exponent));
    return true;
  });
  return result;
}

/// The matrix of cofactors, which is the determinant's gradient.
struct Cofactors : OverMatrices {
  static constexpr kinds::Other kind{"cofactors", kFirst};

  static Tensor run(const Tensor& a) {
    const LuFactors factors(a);
    const Tensor determinants = determinant_from(factors.packed, factors.sign);
    const Tensor needs_care = factors.is_singular || determinants == 0;
    if (!any(needs_care).item<bool>()) return for_matrices(determinants) * inverse_from(a, factors).mT();
    // Of U S Vᵀ they are det(U) det(V) U S' Vᵀ, where each value of S' is the product of the others.
    const Tensor is_chosen = for_matrices(needs_care && all(isfinite(a), {-2, -1}));
    const auto [u, s, vh] = linalg::svd(where(is_chosen, a, identity_for(a)));
    const Tensor others = prod(where(identity_for(a) == 1, 1, s.unsqueeze(-2)), -1);
    const Tensor careful = for_matrices(linalg::det(u) * linalg::det(vh)) * matmul(u * others.unsqueeze(-2), vh);
    const Tensor regular = where(for_matrices(needs_care), identity_for(a), a);
    return where(is_chosen, careful, where(for_matrices(needs_care), NAN, run(regular)));
  }
  static void backward(ReverseStep& step) {
    const Tensor a = step.input(0);
    const Tensor& g = step.grad();
    if (a.size(-1) > 32) {  // the other way takes n times the work and the memory
      const Tensor inverse = linalg::inv(a).mT();
      return step.give(0, for_matrices(linalg::det(a)) *
                              (sum(inverse * g, {-2, -1}, true) * inverse - matmul(inverse, matmul(g.mT(), inverse))));
    }
    // A cofactor is linear in each row but its own. So each row in turn is replaced by g's.
    const Tensor is_replaced = (identity_for(a) == 1).unsqueeze(-1);
    const Tensor each = dispatch(Cofactors{}, where(is_replaced, g.unsqueeze(-3), a.unsqueeze(-3)));
    step.give(0, sum(where(is_replaced, 0, each), -3));
  }
};

struct Determinant : OverMatrices {
  static constexpr kinds::Other kind{"det", kFirst};

  static Tensor run(const Tensor& a) {
    const LuFactors factors(a);
    return determinant_from(factors.packed, factors.sign);
  }
  static void backward(ReverseStep& step) {
    step.give(0, for_matrices(step.grad()) * dispatch(Cofactors{}, step.input(0)));
  }
};

/// Takes a, and then its factors.
struct LogAbsDeterminant : OverMatrices {
  static constexpr kinds::Other kind{"slogdet", kInputs};

  static Tensor run(const Tensor& /*a*/, const Tensor& packed, const Tensor& /*rows*/, const Tensor& /*is_singular*/) {
    return sum(log(abs(diagonal(packed, 0, -2, -1))), -1);
  }
  static void backward(ReverseStep& step) {
    const LuFactors factors(step.input(1), step.input(2), step.input(3));
    step.give(0, for_matrices(step.grad()) * inverse_from(step.input(0), factors).mT());
  }
};

}  // namespace

Tensor linalg::det(const Input& a) {
  const OpScope scope("det", a.where);
  require_square(a);
  return dispatch(Determinant{}, a);
}

linalg::SignAndLog linalg::slogdet(const Input& a) {
  const OpScope scope("slogdet", a.where);
  require_square(a);
  const LuFactors factors(a);
  return {factors.sign * prod(sign(diagonal(factors.packed, 0, -2, -1)), -1),
          dispatch(LogAbsDeterminant{}, a, factors.packed, factors.rows, factors.is_singular)};
}

}  // namespace backtape
