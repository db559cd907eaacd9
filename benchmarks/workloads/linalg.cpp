// A Gaussian process, and each decomposition on many small matrices and on one large one. peers/matrices.py has the
// latter in PyTorch.

#include "benchmarks/workloads/training.h"

namespace workloads {
namespace {

using bt::Tensor;
namespace linalg = bt::linalg;

void gaussian_process(benchmark::State& state) {
  const Tensor x = bt::randn({500, 8}, bt::kFloat64);
  const Tensor y = x.sum(1, true).sin();
  const auto surprise = [&](const Tensor& logs) {
    const Tensor z = x * logs[bt::Slice(2)].exp();
    const Tensor lengths = z.square().sum(1);
    const Tensor near = bt::exp(logs[0] + z.matmul(z.t()) - (lengths.unsqueeze(1) + lengths) / 2);
    const Tensor root = linalg::cholesky(near + logs[1].exp() * bt::eye(x.size(0), x.dtype()));
    return linalg::solve_triangular(root, y, {.upper = false}).square().sum() / 2 + root.diagonal().log().sum();
  };
  const Tensor logs = bt::zeros({10}, bt::kFloat64).requires_grad_();
  Tensor gradient = bt::grad(surprise(logs), logs);
  for ([[maybe_unused]] auto iteration : state) gradient = bt::grad(surprise(logs), logs);
  const Tensor step = 1e-5 * bt::randn_like(logs);
  bt::require(bt::allclose(2 * gradient.dot(step), surprise(logs + step) - surprise(logs - step), 1e-5, 0),
              "it differs from finite differences");
}

bool add_matrices() {
  // Each takes a general matrix and a positive definite one.
  using T = const Tensor&;
  const std::pair<const char*, Tensor (*)(T, T)> calls[] = {
      {"cholesky", [](T, T definite) { return linalg::cholesky(definite); }},
      {"solve", [](T a, T definite) { return linalg::solve(definite, a.narrow(-1, 0, 1)); }},
      {"solve_triangular", [](T a, T definite) { return linalg::solve_triangular(definite, a, {.upper = false}); }},
      {"inv", [](T, T definite) { return linalg::inv(definite); }},
      {"slogdet", [](T a, T) { return linalg::slogdet(a).logabsdet; }},
      {"qr", [](T a, T) { return linalg::qr(a).Q; }},
      {"eigh", [](T, T definite) { return linalg::eigh(definite).eigenvectors; }},
      {"svd", [](T a, T) { return linalg::svd(a).U; }},
      {"lstsq", [](T a, T) { return linalg::lstsq(a, a.narrow(-1, 0, 1)); }},
      {"matrix_exp", [](T a, T) { return linalg::matrix_exp(a / a.size(-1)); }}};
  for (const auto& [name, call] : calls) {
    for (const bt::Shape& shape : {bt::Shape(10000, 3, 3), bt::Shape(1, 2000, 2000)}) {
      add(fmt::format("linalg/{}/{}", name, shape[1]), [shape, call = call](benchmark::State& state) {
        const Tensor a = bt::randn(shape, bt::kFloat64);
        const Tensor definite = a.matmul(a.mT()) / shape[1] + bt::eye(shape[1], a.dtype());
        for ([[maybe_unused]] auto iteration : state) benchmark::DoNotOptimize(call(a, definite));
      });
    }
  }
  return true;
}

const bool has_linalg = add("workload/gaussian_process", gaussian_process) && add_matrices();

}  // namespace
}  // namespace workloads
