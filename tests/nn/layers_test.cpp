// The pitfalls of layers and optimizers, each with its right value.

#include <cfloat>

#include "tests/support/support.h"

namespace backtape::nn {
namespace {

TEST(Layers, AStrideLeavesATailWithoutGradient) {
  const Tensor x = ones({1, 7}).requires_grad_();
  sum(conv1d(x, ones({1, 1, 4}), {}, {.stride = 4})).backward();
  EXPECT_MATCH(x.grad()[0], tensor({1, 1, 1, 1, 0, 0, 0}));
}

TEST(Layers, MaxPoolingOfDegenerateWindows) {
  EXPECT_MATCH(max_pool1d(tensor({{NAN, 1.0}, {1.0, NAN}}), 2), full({2, 1}, NAN));
  EXPECT_EQ(max_pool1d(tensor({{-5.0}}), 2, {.padding = 1})[0][0].item(), -5);
  const Tensor x = leaf({{-INFINITY, -INFINITY}});
  const Tensor y = max_pool1d(x, 3, {.padding = 1});
  y.backward(ones({1, 1}));
  EXPECT_EQ(y.item(), -INFINITY);
  EXPECT_MATCH(x.grad(), tensor({{1, 0}}));
}

TEST(Layers, NormalizationDoesNotCancel) {
  const Tensor x = tensor({40000.0, 40001.0, 40002.0, 40003.0});
  const Tensor expected = tensor({-1.3416, -0.4472, 0.4472, 1.3416});
  EXPECT_MATCH(LayerNorm(4)(x), expected, 1e-4);
  EXPECT_MATCH(BatchNorm1d(1)(x.unsqueeze(1)).flatten(), expected, 1e-4);
}

TEST(Layers, BatchNormStatistics) {
  BatchNorm1d norm(1);
  const Tensor x = leaf({{1.0}, {3.0}});
  sum(square(checkpoint([&](const Tensor& input) { return norm(input); }, x))).backward();
  EXPECT_FLOAT_EQ(norm.running_mean.item(), 0.2);
  EXPECT_FLOAT_EQ(norm.running_var.item(), 1.1);
  EXPECT_TRUE(identical(norm.num_batches_tracked, tensor(1)));
  EXPECT_ERROR(norm(ones({1, 1})), "more than one value");
  norm.eval();
  EXPECT_NEAR(norm(ones({1, 1})).item(), 0.8 / std::sqrt(1.1), 1e-5);
}

TEST(Layers, AWhollyMaskedQueryGivesZeros) {
  for (const double dropout_p : {0.0, 0.1}) {
    const Tensor x = leaf({{1.0, 2.0}});
    const Tensor y = scaled_dot_product_attention(x, x, x, {tensor({{false}}), dropout_p});
    sum(y).backward();
    EXPECT_MATCH(y, zeros({1, 2}));
    EXPECT_MATCH(x.grad(), zeros({1, 2}));
  }
}

TEST(Layers, AttentionMasksMustCoverEveryQueryAndKey) {
  MultiheadAttention attention(2, 2);
  const Tensor x = ones({5, 3, 2});
  for (const Shape& shape : {Shape(5), Shape(3, 1), Shape(1, 5), Shape(5, 3), Shape(15)}) {
    EXPECT_ERROR(attention(x, {.key_padding_mask = zeros(shape)}), "not [3, 5]");
    EXPECT_ERROR(attention(x, {.attn_mask = zeros(shape)}), "not [5, 5] or [6, 5, 5]");
  }
}

TEST(Layers, TakeABatchWithoutExamples) {
  const Tensor x = zeros({0, 4, 6}).requires_grad_();
  const RecurrentOptions options{.num_layers = 2, .batch_first = true, .bidirectional = true};
  Sequential signal{Conv1d(4, 4, 3), BatchNorm1d(4), MaxPool1d(2), AvgPool1d(2),
                    Dropout(),       Linear(1, 6),   LayerNorm(6), Softmax(1)};
  for (const Tensor& y : {signal(x), LSTM(6, 3, options)(x).output, GRU(6, 3, options)(x).output,
                          MultiheadAttention(6, 2, {.batch_first = true})(x)}) {
    EXPECT_EQ(y.shape(), x.shape());
    EXPECT_EQ(grad(sum(y), x).shape(), x.shape());
  }
  EXPECT_ERROR(GRU(6, 3)(x), "at least one step");
}

TEST(Layers, DropoutDropsPOnlyInTraining) {
  manual_seed(0);
  Dropout layer(0.001);
  const Tensor x = ones({1000000}).requires_grad_();
  const Tensor y = layer(x);
  sum(y).backward();
  EXPECT_NEAR(mean(y == 0).item(), 0.001, 1e-4);
  EXPECT_FLOAT_EQ(amax(y).item(), 1 / 0.999);
  EXPECT_TRUE(equal(x.grad(), y));
  layer.eval();
  EXPECT_TRUE(equal(layer(x), x));
  EXPECT_MATCH(dropout(ones({3}), 1), zeros({3}));
  EXPECT_ERROR(Dropout(1.5), "1.5");
}

TEST(Layers, LossModulesPassTheirOptionsOn) {
  const Tensor logits = randn({4, 3});
  const Tensor labels = tensor({0, 2, 1, 1});
  EXPECT_MATCH(CrossEntropy({.label_smoothing = 0.3})(logits, labels),
               cross_entropy(logits, labels, {.label_smoothing = 0.3}));
  EXPECT_MATCH(NLLLoss()(log_softmax(logits, 1), labels), CrossEntropyLoss()(logits, labels));
  EXPECT_MATCH(MSELoss({Reduction::None})(logits, zeros({4, 3})), square(logits));
  EXPECT_ERROR(MSELoss()(zeros({4, 1}), zeros({4})), "[4, 1], and the target [4]");
}

TEST(Optimizers, IdleMomentsNeverBecomeSubnormal) {
  const Tensor w = ones({3}).requires_grad_();
  Adam optimizer({w}, {.betas = {0.9, 0.9}});
  for (int step = 0; step < 1200; ++step) {
    w.set_grad(full({3}, step == 0 ? 1.0 : 0.0));
    optimizer.step();
    for (const char* moment : {"0.first_moment", "0.second_moment"}) {
      ASSERT_NE(std::fpclassify(optimizer.state_dict().at(moment)[0].item<float>()), FP_SUBNORMAL);
    }
  }
}

TEST(Optimizers, AStateHoldsEverySetting) {
  const Tensor w = leaf({1.0});
  SGD loaded({w}, {.momentum = 0.1, .dampening = 0.5});
  loaded.load_state_dict(SGD({w}, {.lr = 1, .momentum = 0.5, .weight_decay = 1, .nesterov = true}).state_dict());
  w.set_grad(ones({1}));
  loaded.step();
  EXPECT_EQ(w.item(), -2);
}

TEST(Optimizers, RefuseWhatCannotWork) {
  const Tensor w = leaf({1.0});
  EXPECT_ERROR(make_optimizer("lion", {w}), "choose from sgd, momentum, nesterov, rmsprop, adam, adamw, adagrad");
  EXPECT_ERROR(SGD({w * 2}), "no parameter");
  EXPECT_ERROR(SGD(Tensors()), "no parameters");
  EXPECT_ERROR(Adam({w}, {.lr = -1}), "learning rate");
  SGD optimizer({w});
  EXPECT_ERROR(optimizer.add_param_group({w}), "two groups");
}

TEST(Optimizers, ANonFiniteGradientCanBeRefusedAndAHugeOneClipped) {
  const Tensor w = leaf({1.0, 1.0});
  w.set_grad(tensor({3e30, 4e30}));
  EXPECT_TRUE(grads_are_finite({w}));
  EXPECT_NEAR(clip_grad_norm_({w}, 1) / 5e30, 1, 1e-6);
  EXPECT_MATCH(w.grad(), tensor({0.6, 0.8}));
  w.set_grad(tensor({1.0, INFINITY}));
  EXPECT_FALSE(grads_are_finite({w}));
  EXPECT_ERROR(clip_grad_norm_({w}, 1), "inf");
}

}  // namespace
}  // namespace backtape::nn
