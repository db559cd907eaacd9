// Fits a Gaussian process to noisy samples of a curve by L-BFGS, and predicts the curve between them.

#include <backtape/backtape.h>

namespace bt = backtape;

int main() {
  bt::manual_seed(0);
  const auto curve = [](const bt::Tensor& x) { return (3 * x).sin() + x / 2; };
  const bt::Tensor x = bt::uniform(-2, 2, {200, 1}, bt::kFloat64);
  const bt::Tensor y = curve(x) + 0.1 * bt::randn_like(x);

  // The logarithms of the kernel's height and width, and of the noise.
  const bt::Tensor logs = bt::zeros({3}, bt::kFloat64).requires_grad_();
  const auto kernel = [&](const bt::Tensor& a, const bt::Tensor& b) {
    return bt::exp(2 * logs[0] - (bt::cdist(a, b) / logs[1].exp()).square() / 2);
  };
  const auto root = [&] {
    return bt::linalg::cholesky(kernel(x, x) + bt::exp(2 * logs[2]) * bt::eye(x.size(0), bt::kFloat64));
  };

  bt::nn::LBFGS optimizer({logs}, {.max_iter = 50});
  optimizer.step([&] {
    optimizer.zero_grad();
    const bt::Tensor lower = root();
    bt::Tensor loss =
        bt::linalg::solve_triangular(lower, y, {.upper = false}).square().sum() / 2 + lower.diagonal().log().sum();
    loss.backward();
    return loss;
  });

  const bt::NoGradGuard no_grad;
  const bt::Tensor grid = bt::linspace(-1.9, 1.9, 100, bt::kFloat64).unsqueeze(1);
  const bt::Tensor predicted = kernel(grid, x).matmul(bt::linalg::cholesky_solve(y, root()));
  const double noise = logs[2].exp().item();
  const double error = (predicted - curve(grid)).abs().max().item();
  fmt::print("width {:.3f}, noise {:.3f} (truly 0.1), largest error {:.3f}\n", logs[1].exp().item(), noise, error);
  return std::abs(noise - 0.1) < 0.02 && error < 0.1 ? 0 : 1;
}
