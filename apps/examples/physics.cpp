// A physics-informed network. It learns u(t) from the equation of a damped spring alone:
// u'' + 2u' + 26u = 0, with u(0) = 1 and u'(0) = −1. The true solution is exp(−t) cos 5t.

#include <backtape/backtape.h>

namespace bt = backtape;

/// Each row of u depends on its own row of t alone, so the gradient of the sum holds every derivative.
bt::Tensor derivative(const bt::Tensor& u, const bt::Tensor& t) {
  return bt::grad(bt::sum(u), t, {.create_graph = true});
}

int main() {
  bt::manual_seed(0);
  bt::nn::Sequential net{bt::nn::Linear(1, 32), bt::nn::Tanh(), bt::nn::Linear(32, 32), bt::nn::Tanh(),
                         bt::nn::Linear(32, 1)};
  // This form meets both initial conditions whatever the network gives.
  const auto solution = [&](const bt::Tensor& t) { return 1 - t + t * t * net(4 * t - 2); };

  constexpr int kSteps = 2000;
  bt::nn::Adam optimizer(net.parameters(), {.lr = 1e-2});
  bt::nn::Schedule schedule = bt::nn::CosineAnnealingLR(optimizer, kSteps);
  const bt::Tensor times = bt::linspace(0, 1, 48).unsqueeze(1);
  for (int step = 0; step <= kSteps; ++step) {
    const bt::Tensor t = times.detach().requires_grad_();
    const bt::Tensor u = solution(t);
    const bt::Tensor velocity = derivative(u, t);
    const bt::Tensor loss = bt::mean(bt::square(derivative(velocity, t) + 2 * velocity + 26 * u));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    schedule.step();
    if (step % 400 == 0) fmt::print("step {:4}  residual {:.2e}\n", step, loss.item());
  }

  const bt::Tensor t = bt::linspace(0, 1, 1000).unsqueeze(1);
  const double error = bt::amax(bt::abs(solution(t) - bt::exp(-t) * bt::cos(5 * t))).item();
  fmt::print("largest error against the true solution: {:.1e}\n", error);
  return error < 0.01 ? 0 : 1;
}
