#include "benchmarks/workloads/simulations.h"

namespace workloads {

using bt::Tensor;

Tensor usual_rates() { return bt::tensor({1.01, 0.4, 0.1, 0.4}, bt::kFloat64); }

Tensor orbit(const Tensor& rates, int steps) {
  constexpr double kStep = 0.02;
  const auto slope = [&p = rates](const Tensor& x, const Tensor& y) {
    return std::pair(p[0] * x - p[1] * x * y, p[2] * x * y - p[3] * y);
  };
  Tensor x = bt::tensor(2.0, bt::kFloat64);
  Tensor y = bt::tensor(1.0, bt::kFloat64);
  bt::Tensors states;
  for (int step = 0; step < steps; ++step) {
    const auto [a, b] = slope(x, y);
    const auto [c, d] = slope(x + kStep / 2 * a, y + kStep / 2 * b);
    const auto [e, f] = slope(x + kStep / 2 * c, y + kStep / 2 * d);
    const auto [g, k] = slope(x + kStep * e, y + kStep * f);
    x = x + kStep / 6 * (a + 2 * c + 2 * e + g);
    y = y + kStep / 6 * (b + 2 * d + 2 * f + k);
    states.insert(states.end(), {x, y});
  }
  return bt::stack(states);
}

Tensor orbit_loss(const Tensor& rates, int steps) { return bt::sum(bt::square(orbit(rates, steps) - 1)); }

Tensor pendulum(const Tensor& constants) {
  Tensor state = bt::tensor({1.0, 0.0}, bt::kFloat64);
  for (int step = 0; step < 1000; ++step) {
    const Tensor torque = constants[2] * bt::cos(constants[3] * (0.01 * step)) - constants[0] * bt::sin(state[0]) -
                          constants[1] * state[1];
    state = state + 0.01 * bt::stack({state[1], torque});
  }
  return bt::sum(bt::square(state));
}

Tensor n_body(const Tensor& places) {
  Tensor x = places;
  Tensor v = bt::zeros_like(x);
  for (int step = 0; step < 20; ++step) {
    const Tensor apart = x.unsqueeze(0) - x.unsqueeze(1);
    const Tensor closeness = bt::rsqrt(bt::sum(bt::square(apart), 2, true) + 0.1);
    v = v + 0.01 * bt::sum(apart * bt::pow(closeness, 3), 1);
    x = x + 0.01 * v;
  }
  return bt::sum(bt::square(x));
}

Tensor kalman(const Tensor& transition) {
  const Tensor identity = bt::eye(transition.size(0), bt::kFloat64);
  Tensor mean = bt::zeros({transition.size(0)}, bt::kFloat64);
  Tensor covariance = identity;
  Tensor total = bt::zeros({}, bt::kFloat64);
  for (int step = 0; step < 100; ++step) {
    mean = bt::matmul(transition, mean);
    covariance = bt::matmul(bt::matmul(transition, covariance), transition.mT()) + 0.01 * identity;
    const Tensor error = std::sin(0.1 * step) - mean[0];
    const Tensor variance = covariance[{0, 0}] + 0.1;
    const Tensor gain = covariance[0] / variance;
    mean = mean + gain * error;
    covariance = covariance - gain.unsqueeze(1) * covariance[0];
    total = total + bt::log(variance) + bt::square(error) / variance;
  }
  return total;
}

}  // namespace workloads
