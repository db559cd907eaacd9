// Time and memory grow no faster than the job. Nothing here is timed: work is counted.

#include "tests/support/support.h"

namespace backtape {
namespace {

/// How many ops the work runs on a tensor so large that they are always shared out.
int64_t large_ops_in(const std::function<void()>& work) {
  const Threads two(2);
  const int64_t before = kernels::shares_offered();
  work();
  return kernels::shares_offered() - before;
}

TEST(Growth, LoopsOverPartsPassOverTheWholeOnlyAFewTimes) {
  const Tensor x = ones({2, 200'000, 10}).requires_grad_();
  const Tensor columns = ones({10, 400'000}).mT().requires_grad_();
  const std::vector<std::function<Tensor(int64_t)>> reads = {
      [&](int64_t i) { return x[{0, i}]; },
      [&](int64_t i) { return x[1][i]; },
      [&](int64_t i) { return x.mT()[{None, 1, Slice(), i}] + x.flatten()[i]; },
      [&](int64_t i) { return x[{Slice(), Slice(i, i + 3)}]; },
      [&](int64_t i) { return columns[tensor(i)]; },
      [&](int64_t i) { return columns[tensor({i, 2 * i})]; }};
  for (const bool create_graph : {false, true}) {
    for (const auto& read : reads) {
      EXPECT_LT(large_ops_in([&] {
                  Tensor total = zeros({});
                  for (int64_t i = 0; i < 100; ++i) total = total + sum(square(read(i)));
                  grad(total, {x, columns}, {.create_graph = create_graph, .allow_unused = true});
                }),
                20);
    }
    EXPECT_LT(large_ops_in([&] {
                const Tensor states = x[0] * 1;
                for (int64_t i = 1; i < 100; ++i) states[i] += tanh(states[i - 1]);
                const Tensor slope = grad(sum(square(states)), x, {.create_graph = create_graph});
                if (create_graph) grad(sum(square(slope)), x);
              }),
              50);
  }
  EXPECT_LT(large_ops_in([&] {
              for (int64_t i = 0; i < 100; ++i) sum(x[0][i % 50]).backward();
            }),
            20);
  EXPECT_MATCH(x.grad()[{0, Slice(49, 51), 3}], tensor({2, 0}));
}

TEST(Growth, ManyModulesAndGroupsAreNoBurden) {
  nn::ModuleList<nn::Linear> layers(20'000, 1, 1);
  nn::SGD optimizer({leaf(0.0)});
  for (const nn::Linear& layer : layers) optimizer.add_param_group(layer.parameters());
  EXPECT_EQ(optimizer.parameters().size(), layers.parameters().size() + 1);
}

/// What the work took from the pool and gave back, in megabytes.
int64_t spare_megabytes(const std::function<Tensor()>& work) {
  empty_cache();
  const Tensor result = work();
  return memory_cached() >> 20;
}

TEST(Growth, ReductionsMakeNoWideOrFilledInCopy) {
  using Reduce = Tensor (*)(const Tensor&);
  const Reduce reductions[] = {
      [](const Tensor& x) { return sum(x) + sum(x, 0) + mean(x, 0); },
      [](const Tensor& x) { return var(x, 1) + backtape::std(x) + logsumexp(x, 1); },
      [](const Tensor& x) { return all(x, 0) || any(x); },
      [](const Tensor& x) { return max(x, 1).values + amin(x) + argmax(x) + topk(x, 1).values[0]; },
      [](const Tensor& x) { return tensor(allclose(x, x) && equal(x, x) && all_finite(x)); },
      [](const Tensor& x) -> Tensor { return x[tensor({1, 2})]; },
      [](const Tensor& x) {
        return is_floating(x.dtype()) ? norm(x) + norm(x, 1, 0) + norm(x, 3) + norm(x, INFINITY) : x;
      }};
  for (const Tensor& x : {ones({4096, 4096}, kBool), ones({4096, 4096}, kUInt8), ones({4096}).expand({8192, 4096}),
                          ones({8192, 1}).expand({8192, 4096})}) {
    for (size_t i = 0; const Reduce reduce : reductions) {
      EXPECT_LT(spare_megabytes([&] { return reduce(x); }), 8) << fmt::format("{} of {} {}", i, x.dtype(), x.strides());
      ++i;
    }
  }
}

TEST(Growth, NorDoDrawsRunningSumsOrMasks) {
  const Shape many = {1 << 23};
  EXPECT_LT(spare_megabytes([&] { return randn(many); }), 8);
  EXPECT_LT(spare_megabytes([&] { return normal(1, 2, many); }), 8);
  EXPECT_LT(spare_megabytes([&] { return uniform(1, 2, many); }), 8);
  EXPECT_LT(spare_megabytes([bytes = ones(many, kUInt8)] { return cumsum(bytes, 0); }), 8);
  nn::MultiheadAttention attention(4, 4);
  const Tensor mask = zeros({512, 512}, kBool).expand({32, 512, 512});
  EXPECT_LT(spare_megabytes([&] { return attention(ones({512, 8, 4}), {.attn_mask = mask}); }), 8);
  const Tensor x = ones({32, 512, 2});
  EXPECT_LT(spare_megabytes([&] { return scaled_dot_product_attention(x, x, x, {.attn_mask = mask}); }), 8);
}

}  // namespace
}  // namespace backtape
