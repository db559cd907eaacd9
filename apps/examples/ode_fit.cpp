// Finds the four rates of the predator–prey equations from noisy counts, by descending on a compiled simulation.

#include <backtape/backtape.h>

namespace bt = backtape;

/// Both populations after each of 100 Runge–Kutta steps.
bt::Tensor simulate(const bt::Tensor& rates) {
  const auto slope = [&](const bt::Tensor& state) {
    const bt::Tensor meetings = state[0] * state[1];
    return bt::stack({rates[0] * state[0] - rates[1] * meetings, rates[2] * meetings - rates[3] * state[1]});
  };
  constexpr double kStep = 0.05;
  bt::Tensor state = bt::tensor({2.0, 1.0}, bt::kFloat64);
  bt::Tensors states;
  for (int step = 0; step < 100; ++step) {
    const bt::Tensor a = slope(state);
    const bt::Tensor b = slope(state + kStep / 2 * a);
    const bt::Tensor c = slope(state + kStep / 2 * b);
    const bt::Tensor d = slope(state + kStep * c);
    state = state + kStep / 6 * (a + 2 * b + 2 * c + d);
    states.push_back(state);
  }
  return bt::stack(states);
}

int main() {
  bt::manual_seed(0);
  const bt::Tensor truth = bt::tensor({1.1, 0.7, 0.4, 0.9}, bt::kFloat64);
  const bt::Tensor counts = simulate(truth) * bt::exp(0.02 * bt::randn({100, 2}, bt::kFloat64));

  // Logarithms keep the rates positive.
  const auto misfit = bt::compile([](const bt::Tensor& log_rates, const bt::Tensor& seen) {
    return bt::mean(bt::square(bt::log(simulate(bt::exp(log_rates)) / seen)));
  });
  const bt::Tensor log_rates = bt::full({4}, -0.5, bt::kFloat64).requires_grad_();
  bt::nn::Adam optimizer({log_rates}, {.lr = 0.03});
  for (int step = 0; step <= 1000; ++step) {
    optimizer.zero_grad();
    const bt::Tensor loss = misfit(log_rates, counts);
    loss.backward();
    optimizer.step();
    if (step % 200 == 0) fmt::print("step {:4}  misfit {:.2e}\n", step, loss.item());
  }

  const bt::Tensor rates = bt::exp(log_rates.detach());
  fmt::print("rates {}\nhow the last counts depend on them:\n{}\n", rates, bt::jacfwd(simulate, rates)[-1]);
  return bt::allclose(rates, truth, 0.03) ? 0 : 1;
}
