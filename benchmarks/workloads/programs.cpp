// Functions eagerly and compiled, with the first call's cost, and eager tapes of growing length.

#include "benchmarks/workloads/simulations.h"

namespace workloads {
namespace {

using bt::Tensor;

/// Registers three ways to run `function`. `use(callable, input)` calls it, and may go on to backward.
void add_program(const std::string& name, auto function, const std::function<Tensor()>& make_input, auto use) {
  const auto timing = [=](auto make_callable, bool is_warm) {
    return [=](benchmark::State& state) {
      const Tensor input = make_input();
      const auto warm = make_callable();
      const Tensor expected = use(function, input);
      for (int call = 0; call < 2; ++call) {
        bt::require(bt::allclose(use(warm, input), expected, 1e-3, 1e-3), "it differs from the eager result");
      }
      for ([[maybe_unused]] auto iteration : state) is_warm ? use(warm, input) : use(make_callable(), input);
    };
  };
  add("program/" + name + "/eager", timing([=] { return function; }, true));
  add("program/" + name + "/compiled", timing([=] { return bt::compile(function); }, true));
  add("program/" + name + "/first_call", timing([=] { return bt::compile(function); }, false));
}

const auto kCall = [](const auto& function, const Tensor& x) { return function(x); };

void add_gradient(const std::string& name, auto loss, const std::function<Tensor()>& make_input) {
  add_program(
      name, loss, [=] { return make_input().requires_grad_(); },
      [](const auto& function, const Tensor& x) { return bt::grad(function(x), x); });
}

/// Forward alone, and forward with backward.
void add_chain(const std::string& name, auto function) {
  for (const int64_t size : {1'000, 100'000, 10'000'000}) {
    add_program(fmt::format("{}_{}", name, size), function, [=] { return bt::randn({size}); }, kCall);
    add_program(
        fmt::format("{}_backward_{}", name, size), function, [=] { return bt::randn({size}).requires_grad_(); },
        [](const auto& run, const Tensor& x) {
          const Tensor y = run(x);
          return bt::grad({y}, {x}, {y.dim() > 0 ? x.detach() : bt::ones({})})[0];
        });
  }
}

/// One iteration is one op, with its share of backward.
void time_tape(benchmark::State& state, int steps, bool uses_grad) {
  constexpr int64_t kOpsInAStep = 74;
  const Tensor rates = usual_rates().requires_grad_();
  orbit_loss(rates, steps);  // the pool gets its memory from the system
  while (state.KeepRunningBatch(kOpsInAStep * steps)) {
    const Tensor loss = orbit_loss(rates, steps);
    uses_grad ? (void)bt::grad(loss, rates) : loss.backward();
  }
}

const bool has_programs = [] {
  add_chain("mish", [](const Tensor& x) { return x * bt::tanh(bt::softplus(x)); });
  add_chain("gelu",
            [](const Tensor& x) { return 0.5 * x * (1 + bt::tanh(0.7978845608 * (x + 0.044715 * x * x * x))); });
  add_chain("built_in_gelu", [](const Tensor& x) { return bt::gelu_tanh(x); });
  add_chain("log_density", [](const Tensor& x) { return bt::sum(-0.5 * bt::square((x - 0.3) / 1.7) - 1.4496); });

  add_gradient("ode_gradient", [](const Tensor& rates) { return orbit_loss(rates, 500); }, usual_rates);
  add_gradient("ode_million", [](const Tensor& rates) { return orbit_loss(rates, 13'500); }, usual_rates);
  add_program(
      "ode_jacobian",
      [](const Tensor& rates) { return bt::jacfwd([](const Tensor& p) { return orbit(p, 500); }, rates); }, usual_rates,
      kCall);
  add_gradient("pendulum", pendulum, usual_rates);
  for (const int64_t bodies : {4, 32, 256})
    add_gradient(fmt::format("n_body_{}", bodies), n_body, [=] { return bt::randn({bodies, 3}, bt::kFloat64); });
  for (const int64_t states : {4, 12})
    add_gradient(fmt::format("kalman_{}", states), kalman, [=] { return 0.9 * bt::eye(states, bt::kFloat64) + 0.01; });

  for (const int steps : {100, 400, 1'500, 13'500}) {
    for (const bool uses_grad : {false, true}) {
      add(fmt::format("program/tape_{}/{}", 74 * steps, uses_grad ? "grad" : "backward"),
          [=](benchmark::State& state) { time_tape(state, steps, uses_grad); });
    }
  }
  return true;
}();

}  // namespace
}  // namespace workloads
