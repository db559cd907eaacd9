// The paths that only layers of real width take: Winograd's convolution, and recurrences that share out their units.

#include "tests/support/support.h"

namespace backtape {
namespace {

/// The result, then the gradients of its product with `upstream`.
Tensors convolved(const Tensors& inputs, const Tensor& upstream, SpatialSize padding, DType type) {
  Tensors own;
  for (const Tensor& x : inputs) own.push_back(x.detach().to(type).requires_grad_());
  const Tensor y = conv2d(own[0], own[1], own[2], {.padding = padding});
  Tensors all = grad({y}, own, {upstream.to(type)});
  all.insert(all.begin(), y.detach());
  return all;
}

TEST(Winograd, IsCloseToFloat64AndIgnoresTheThreadsAndTheBatch) {
  manual_seed(3);
  struct Size {
    Shape input;
    int64_t outputs;
    SpatialSize padding;
  };
  for (const auto& [input, outputs, padding] : {Size{{3, 64, 8, 8}, 64, 1},
                                                {{2, 37, 9, 6}, 203, {0, 3}},
                                                {{9, 33, 21, 19}, 41, 1},
                                                {{14, 150, 5, 7}, 131, {2, 1}}}) {
    SCOPED_TRACE(to_string(input));
    const Tensors inputs = {relu(randn(input)), randn({outputs, input[1], 3, 3}), randn({outputs})};
    const Tensor upstream =
        randn({input[0], outputs, input[2] + 2 * padding.at(0, 2) - 2, input[3] + 2 * padding.at(1, 2) - 2});
    const Tensors expected = convolved(inputs, upstream, padding, kFloat64);
    const Tensors found = (Threads(1), convolved(inputs, upstream, padding, kFloat32));
    for (size_t i = 0; i < found.size(); ++i)
      EXPECT_LT((amax(abs(found[i] - expected[i])) / amax(abs(expected[i]))).item(), 2e-6) << i;
    for (const int threads : {3, 16}) {
      const Profiler simulation({.threads = threads});
      for (size_t i = 0; const Tensor& shared : convolved(inputs, upstream, padding, kFloat32))
        EXPECT_TRUE(identical(shared, found[i++]));
    }
    const Tensors alone =
        convolved({inputs[0][Slice(1, 2)], inputs[1], inputs[2]}, upstream[Slice(1, 2)], padding, kFloat32);
    for (const size_t i : {0, 1}) EXPECT_TRUE(identical(alone[i][0], found[i][1]));
  }
}

TEST(Winograd, OnePixelReachesOnlyItsOwnWindows) {
  for (const double pixel : {1e8, double{INFINITY}, double{NAN}}) {
    const Tensor x = ones({2, 32, 6, 6});
    x[{0, 5, 1, 1}] = pixel;
    const Tensor y = conv2d(x, ones({32, 32, 3, 3}));
    const Tensor expected = full_like(y, 9 * 32);
    expected[{0, Slice(), Slice(0, 2), Slice(0, 2)}] = pixel + 287;
    EXPECT_MATCH(y, expected, 5e-6);
    EXPECT_EQ(sum(y == 9 * 32).item(), y.numel() - int64_t{4} * 32);
  }
  const Tensor dot = zeros({1, 32, 6, 6});
  dot[{0, 5, 1, 1}] = 0.3;
  EXPECT_EQ(sum(conv2d(dot, full({32, 32, 3, 3}, 0.7)) != 0).item(), 4 * 32);

  Tensors inputs = {randn({2, 32, 6, 6}), randn({40, 32, 3, 3}), randn({40})};
  const Tensor upstream = randn({2, 40, 4, 4});
  inputs[0][{1, 3, 0, 5}] = INFINITY;
  inputs[1][{7, 9, 0, 0}] = -INFINITY;
  upstream[{0, 2, 3, 3}] = NAN;
  const Tensors expected = convolved(inputs, upstream, 0, kFloat64);
  for (size_t i = 0; const Tensor& found : convolved(inputs, upstream, 0, kFloat32))
    EXPECT_MATCH(found, expected[i++], 1e-4);
}

TEST(Recurrence, AWideLayerMatchesItsCompositionOnAnyThreads) {
  constexpr int64_t kHidden = 139;
  for (const int64_t gates : {3, 4}) {
    Tensors in = {randn({3, 19, gates * kHidden}, kFloat64), randn({gates * kHidden, kHidden}, kFloat64) / 10,
                  randn({19, kHidden}, kFloat64),
                  randn(gates == 3 ? Shape(3 * kHidden) : Shape(19, kHidden), kFloat64)};
    for (const Tensor& x : in) x.requires_grad_();
    const auto gradients = [&](bool is_composed) {
      const Tensor y = (gates == 3 ? gru_recurrence : lstm_recurrence)(in[0], in[1], in[2], in[3]);
      return grad(sum(sin(y)), in, {.create_graph = is_composed});
    };
    const Tensors alone = (Threads(1), gradients(false));
    for (size_t i = 0; const Tensor& expected : gradients(true)) EXPECT_MATCH(alone[i++], expected, 1e-11);
    for (const int threads : {3, 64}) {
      const Threads many(threads);
      for (size_t i = 0; const Tensor& shared : gradients(false)) EXPECT_TRUE(identical(shared, alone[i++]));
    }
  }
}

}  // namespace
}  // namespace backtape
