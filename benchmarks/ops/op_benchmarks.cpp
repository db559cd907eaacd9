#include "benchmarks/ops/op_benchmarks.h"

#include <benchmark/benchmark.h>

#include <algorithm>

#include "benchmarks/ops/native.h"
#include "benchmarks/workloads/training.h"

namespace ops {
namespace {

using namespace backtape;

struct Setup {
  const table::Row* row;
  table::Sizes sizes;
  DType type;
  bool transposed;
  bool with_eigen;

  Tensors inputs() const {
    Tensors all = table::make_inputs(table::draws_for(*row, sizes), type);
    if (transposed) all[0] = all[0].detach().mT().contiguous().mT().detach().requires_grad_(all[0].requires_grad());
    return all;
  }
};

/// The multiplications and additions of a product, which has none if the row is not one.
double arithmetic(const std::string& name, const Tensors& inputs, const Tensor& result) {
  const auto elements = static_cast<double>(result.numel());
  if (name.starts_with("conv")) return 2 * elements * static_cast<double>(inputs[1][0].numel());
  const bool is_product = name.starts_with("matmul") || name.starts_with("linear");
  return is_product ? 2 * elements * static_cast<double>(inputs[0].size(-1)) : 0;
}

void count_work(benchmark::State& state, const Setup& setup, const Tensors& inputs, const Tensor& result,
                bool backward) {
  const auto rate = [](double amount) {
    return benchmark::Counter(amount / 1e9, benchmark::Counter::kIsIterationInvariantRate);
  };
  int64_t bytes = result.nbytes();
  for (const Tensor& input : inputs) bytes += input.nbytes();
  const double operations = arithmetic(setup.row->name, inputs, result);
  const bool is_view = result.impl().storage.get() == inputs[0].impl().storage.get();
  if (operations > 0) {
    state.counters["GFLOP"] = rate(backward ? 2 * operations : operations);
  } else if (!is_view) {
    state.counters["GB"] = rate(static_cast<double>(bytes));
  }
}

void forward(benchmark::State& state, const Setup& setup) {
  const Tensors inputs = setup.inputs();
  count_work(state, setup, inputs, setup.row->run(inputs), false);
  for ([[maybe_unused]] auto iteration : state) benchmark::DoNotOptimize(setup.row->run(inputs));
  if (!setup.with_eigen || setup.transposed) return;
  const auto eigen = with_eigen(setup.row->name, setup.sizes.r, setup.sizes.c, setup.sizes.k, setup.type == kFloat64);
  if (!eigen) return;
  eigen();
  const auto start = std::chrono::steady_clock::now();
  for (int64_t i = 0; i < state.max_iterations; ++i) eigen();
  const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
  state.counters["eigen_us"] = took.count() / static_cast<double>(state.max_iterations);
}

void backward(benchmark::State& state, const Setup& setup) {
  const Tensors inputs = setup.inputs();
  const Tensor result = setup.row->run(inputs);
  const Tensor upstream = rand_like(result);
  const auto step = [&] {
    result.backward(upstream, {.retain_graph = true});
    for (const Tensor& input : inputs) input.set_grad({});
  };
  step();
  for ([[maybe_unused]] auto iteration : state) step();
  count_work(state, setup, inputs, result, true);
}

}  // namespace

void register_all(const Choice& choice) {
  for (const table::Row& row : table::rows()) {
    if (!choice.names.empty() && std::ranges::count(choice.names, row.name) == 0) continue;
    const Tensors sample = table::make_inputs(table::cases_of(row)[0].draws, kFloat32);
    const bool has_gradient = row.run(sample).requires_grad();
    for (const table::Sizes asked : choice.sizes) {
      const table::Sizes sizes = choice.sizes.size() > 1 ? table::for_benchmark(row, asked) : asked;
      for (const std::string& layout : choice.layouts) {
        const Setup setup{&row, sizes, choice.type, layout == "transposed", choice.with_eigen};
        if (setup.transposed && sample[0].dim() < 2) continue;
        const std::string name = fmt::format("op/{}/{}x{}x{}/{}", row.name, asked.r, asked.c, asked.k, layout);
        workloads::add(name + "/forward", [=](benchmark::State& state) { forward(state, setup); });
        if (has_gradient) workloads::add(name + "/backward", [=](benchmark::State& state) { backward(state, setup); });
      }
    }
  }
}

}  // namespace ops
