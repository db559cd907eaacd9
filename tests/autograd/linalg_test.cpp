// The pitfalls of linear algebra, and the blocked algorithms that small matrices never reach.

#include "tests/support/support.h"

namespace backtape::linalg {
namespace {

Tensor doubles(const Literal& values) { return tensor(values, kFloat64); }
Tensor gradient_of(const TensorFunction& function, const Tensor& x) { return value_and_grad(function, x).derivative; }

TEST(Linalg, RepeatedValuesSpoilNoGradientThatNeedsNoneOfTheirVectors) {
  EXPECT_MATCH(gradient_of([](const Tensor& a) { return eigh(a).eigenvalues.square().sum(); }, eye(3)), 2 * eye(3));
  EXPECT_MATCH(gradient_of([](const Tensor& a) { return svd(a).S.sum(); }, eye(3)), eye(3));
  const auto of_vector = [](int64_t which) {
    return [which](const Tensor& a) {
      const Tensor v = eigh(a).eigenvectors.select(1, which);
      return v[0] * v[2] + v[0] * v[1];
    };
  };
  EXPECT_MATCH(gradient_of(of_vector(2), diag(doubles({1, 1, 2}))), doubles({{0, 0, 0.5}, {0, 0, 0}, {0.5, 0, 0}}));
  EXPECT_FALSE(all_finite(gradient_of(of_vector(0), diag(doubles({1, 1, 2}))))) << "it has no derivative";
}

TEST(Linalg, TheDeterminantIsSmoothAtSingularMatrices) {
  EXPECT_MATCH(gradient_of(det, doubles({{1, 3}, {2, 6}})), doubles({{6, -2}, {-3, 1}}));
  EXPECT_MATCH(hessian(det, zeros({2, 2})).reshape(4, 4), diag(tensor({1.0, -1.0, -1.0, 1.0})).flip(1));
  const Tensor rank_one = outer(doubles({1, 2, 3}), doubles({2, -1, 1})).requires_grad_();
  EXPECT_TRUE(gradgradcheck(det, {rank_one}));
  const Tensor large = (eye(34, kFloat64) + 0.1 * randn({34, 34}, kFloat64)).requires_grad_();
  const Tensor direction = randn({34, 34}, kFloat64);
  EXPECT_MATCH(hvp(det, large, direction).derivative,
               (gradient_of(det, large + 1e-6 * direction) - gradient_of(det, large - 1e-6 * direction)) / 2e-6, 1e-6);
  EXPECT_FLOAT_EQ(det(diag(tensor({1e30, 1e30, 1e-30, 1e-30}))).item(), 1);
}

TEST(Linalg, SlogdetNeitherUnderflowsNorForgetsSwaps) {
  const auto both = [](const Tensor& a) { return stack({slogdet(a).sign, slogdet(a).logabsdet}); };
  EXPECT_MATCH(both(0.1 * eye(100)), tensor({1.0, -230.2585}));
  EXPECT_MATCH(both(eye(2).flip(0)), tensor({-1, 0}));
  EXPECT_MATCH(both(ones({2, 2})), tensor({0.0, -INFINITY}));
}

TEST(Linalg, TheOtherTriangleIsNotRead) {
  const auto log_determinant = [](const Tensor& a) { return 2 * cholesky(a).diagonal().log().sum(); };
  EXPECT_MATCH(gradient_of(log_determinant, doubles({{2, NAN}, {1, 2}})), doubles({{2, -1}, {-1, 2}}) / 3);
  const Tensor a = leaf({{1.0, NAN}, {2.0, 1.0}});
  const Tensor x = solve_triangular(a, ones({2, 1}), {.upper = false});
  EXPECT_MATCH(x.flatten(), tensor({1, -1}));
  EXPECT_MATCH(grad(x.sum(), a), tensor({{1, 0}, {-1, 1}}));
  EXPECT_MATCH(eigvalsh(a), tensor({-1, 3}));
}

TEST(Linalg, AFailureNamesItsMatrix) {
  const auto after_the_identity = [](const Literal& second) { return stack({eye(2), tensor(second, kFloat32)}); };
  EXPECT_ERROR(cholesky(after_the_identity({{1, 2}, {2, 1}})),
               "matrix [1] of the batch [2, 2, 2] is not positive definite");
  EXPECT_ERROR(cholesky(after_the_identity({{1.0, 0.0}, {NAN, 1.0}})), "matrix [1]");
  EXPECT_ERROR(inv(after_the_identity({{1, 2}, {2, 4}})), "matrix [1] of the batch [2, 2, 2] is singular");
  EXPECT_ERROR(svd(after_the_identity({{1.0, 0.0}, {INFINITY, 1.0}})),
               "matrix [1] of the batch [2, 2, 2] is not finite");
  EXPECT_ERROR(solve(arange(1.0, 10.0).reshape(3, 3) / 10, ones({3})), "the [3, 3] matrix is singular");
  EXPECT_ERROR(solve_triangular(zeros({2, 2}), ones({2}), {.upper = true}), "linalg_test.cpp");
  EXPECT_MATCH(inv(diag(tensor({1.0, 1e-30})))[1][1] * 1e-30, tensor(1.0));
  Tensor many = eye(3).repeat(40, 500, 1, 1);
  many[{7, 300}] = 0, many[{39, 2}] = 0;
  const Threads threads(3);
  EXPECT_THROW(inv(many), LinAlgError);
  EXPECT_ERROR(inv(many), "matrix [7, 300]");
}

TEST(Linalg, ARightSideIsAVectorOnlyIfItHasOneAxis) {
  const Tensor b = tensor({{1.0, 2.0}, {3.0, 4.0}});
  EXPECT_MATCH(solve(stack({eye(2), 2 * eye(2)}), b), stack({b, b / 2}));
  EXPECT_MATCH(solve(2 * eye(2), stack({b, -b})), stack({b, -b}) / 2);
}

TEST(Linalg, LeastSquaresAssumesNoRankAndSquaresNoCondition) {
  EXPECT_MATCH(lstsq(ones({2, 2}), tensor({1.0, 3.0})), tensor({1, 1}));
  EXPECT_MATCH(lstsq(tensor({{1.0, 1.0}, {1e-4, 0.0}, {0.0, 1e-4}}), tensor({3.0, 1e-4, 2e-4})), tensor({1, 2}));
  EXPECT_MATCH(pinv(zeros({2, 3})), zeros({3, 2}));
  const auto of_rank_one = [](const Tensor& u, const Tensor& v) { return pinv(outer(u, v), 1e-9); };
  EXPECT_TRUE(gradcheck(of_rank_one, {leaf({1.0, 2.0, -1.0}, kFloat64), leaf({0.5, 3.0}, kFloat64)}));
}

TEST(Linalg, WideMatricesHaveGradients) {
  const Tensor a = doubles({{3, 1, 2}, {4, 5, 6}});
  EXPECT_MATCH(gradient_of([](const Tensor& x) { return qr(x).R.square().sum(); }, a), 2 * a);
  const auto polar = [](const Tensor& x) {
    const auto [u, s, vh] = svd(x);
    return matmul(u, vh)[0][1];
  };
  EXPECT_MATCH(gradient_of(polar, doubles({{2, 0}})), doubles({{0.0, 0.5}}));
}

TEST(Linalg, EachExponentialIsScaledByItself) {
  EXPECT_MATCH(matrix_exp(tensor({{-1000.0, 1000.0}, {1000.0, -1000.0}})), full({2, 2}, 0.5));
  EXPECT_MATCH(matrix_exp(tensor({{{0.0, 1.0}, {0.0, 0.0}}, {{NAN, 0.0}, {0.0, 0.0}}})),
               stack({tensor({{1.0, 1.0}, {0.0, 1.0}}), full({2, 2}, NAN)}));
}

TEST(Linalg, NormsOfEveryOrder) {
  const Tensor a = tensor({{3.0, 0.0}, {4.0, 5.0}});
  const Tensor found = stack({matrix_norm(a), matrix_norm(a, "nuc"), matrix_norm(a, 2), matrix_norm(a, -2),
                              matrix_norm(a, -1), matrix_norm(a, INFINITY)});
  EXPECT_MATCH(found.square(), tensor({50, 80, 45, 5, 25, 81}));
  EXPECT_ERROR(matrix_norm(a, 3), "not 3");
}

TEST(Linalg, LargeMatricesAreRebuiltFromTheirFactorsOnAnyNumberOfThreads) {
  manual_seed(0);
  for (const DType type : {kFloat32, kFloat64}) {
    for (const int64_t size : {13, 17, 50, 211}) {
      const Tensor a = randn({size, size}, type);
      const Tensor tall = randn({size + 29, size}, type);
      const Tensor definite = matmul(tall.mT(), tall) / size + eye(size, type);
      const Tensor identity = eye(size, type);
      const auto residuals = [&] {
        const Tensor root = cholesky(definite);
        const auto [q, r] = qr(tall * 1e-25);
        const auto [values, vectors] = eigh(definite);
        const auto [u, s, vh] = svd(tall.mT());
        const Tensor regular = q[Slice(0, size)] + 2 * identity.flip(0);
        return Tensors{matmul(root, root.mT()) - definite,
                       matmul(definite, cholesky_solve(a, root)) - a,
                       matmul(regular, solve(regular, a)) - a,
                       matmul(inv(regular), regular) - identity,
                       matmul(q, r * 1e25) - tall,
                       matmul(q.mT(), q) - identity,
                       matmul(vectors * values, vectors.mT()) - definite,
                       matmul(u * s, vh) - tall.mT(),
                       slogdet(definite).logabsdet / values.log().sum() - 1,
                       matmul(pinv(tall), tall) - identity,
                       matmul(matrix_exp(a / size), matrix_exp(-a / size)) - identity};
      };
      const Tensors alone = (Threads(1), residuals());
      for (size_t i = 0; const Tensor& shared : (Threads(3), residuals())) {
        EXPECT_LT(shared.abs().max().item(), type == kFloat32 ? 1e-4 : 1e-12) << size << ", residual " << i;
        EXPECT_TRUE(identical(shared, alone[i++]));
      }
    }
  }
}

TEST(Linalg, ADecompositionPassesThroughTheTransformsWhole) {
  const Tensor a = randn({4, 3, 2});
  const auto decompose = [](const Tensor& x) { return svd(x); };
  EXPECT_MATCH(vmap(decompose)(a).Vh, svd(a).Vh);
  EXPECT_MATCH(compile(decompose)(a).S, svdvals(a));
}

TEST(Einsum, TakesRepeatedLoneAndImpliedLabels) {
  EXPECT_MATCH(einsum("iij->ij", {arange(12).reshape(2, 2, 3)}), tensor({{0, 1, 2}, {9, 10, 11}}));
  EXPECT_MATCH(gradient_of([](const Tensor& a) { return einsum("ii", {a}); }, ones({2, 2})), eye(2));
  EXPECT_MATCH(gradient_of([](const Tensor& a) { return einsum("ij,k->k", {a, tensor({3.0, 4.0})}).sum(); },
                           tensor({{1.0, 2.0}})),
               tensor({{7, 7}}));
  EXPECT_EQ(einsum("ba", {ones({2, 3})}).shape(), Shape(3, 2));
  EXPECT_MATCH(einsum("i j, j k -> i k", {arange(4).reshape(2, 2), arange(4).reshape(2, 2)}),
               tensor({{2, 3}, {6, 11}}));
  const auto [a, b] = std::pair(randn({2, 1, 3, 4}), randn({5, 4, 2}));
  EXPECT_MATCH(einsum("...ij,...jk", {a, b}), matmul(a, b));
  for (const char* wrong : {"ij,jk->iz", "ij,jk->ii", "ij", "i1,jk", "ijk,jk", "ij,kj"})
    EXPECT_ERROR(einsum(wrong, {ones({2, 3}), ones({3, 2})}), "einsum: ");
}

TEST(Einsum, ChoosesAnOrderThatStaysSmall) {
  // From the left, the first product would have 10¹² elements.
  const Tensor column = ones({1000000, 1});
  EXPECT_MATCH(einsum("ia,ja,jb,ib->", {column, column, column, column}) / 1e12, tensor(1.0));
}

TEST(Distances, DoNotCancel) {
  const Tensor points = randn({40, 3}) + 1000;
  const Tensor found = cdist(points.requires_grad_(), points);
  EXPECT_MATCH(found, (points.unsqueeze(1) - points).norm(2, -1));
  EXPECT_EQ(found.trace().item(), 0);
  EXPECT_TRUE(all_finite(grad(found.sum(), points)));
  const Tensor many = randn({300, 30}).requires_grad_();
  const Tensor direct = (many.unsqueeze(1) - many).abs().sum(-1);
  EXPECT_MATCH(grad(cdist(many, many, 1).mean(), many), grad(direct.mean(), many));
}

}  // namespace
}  // namespace backtape::linalg
