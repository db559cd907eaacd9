// From the same weights and batches, each model and optimizer follows PyTorch's loss in float64.

#include <nlohmann/json.hpp>

#include <fstream>

#include "apps/examples/transformer.h"
#include "tests/support/support.h"
#include "tests/table/table.h"

namespace backtape::nn {
namespace {

constexpr int64_t kSteps = 20;

struct Regime {
  std::function<Optimizer(const Tensors&)> optimizer = [](const Tensors& all) { return Adam(all, {.lr = 0.01}); };
  std::function<Schedule(Optimizer&)> schedule{};
  std::function<void(const Tensors&)> clip{};
  double tokens = 0;
};

void expect_pytorchs_losses(const char* name, auto model, const Shape& shape, const Regime& regime = {}) {
  SCOPED_TRACE(name);
  const auto expected =
      nlohmann::json::parse(std::ifstream(BACKTAPE_SOURCE_DIR "/tests/fixtures/models.json")).at(name);
  model.to(kFloat64);
  std::string names;
  for (std::uint64_t seed = 0; const auto& [key, values] : model.state_dict()) {
    names += fmt::format("{}{}{}", names.empty() ? "" : " ", key, values.shape());
    const bool is_buffer = key.find("running") != std::string::npos || key.ends_with("tracked");
    if (!is_buffer) values.copy_(table::Draw{values.shape(), -0.4, 0.4, '%'}.make(seed));
    ++seed;
  }
  ASSERT_EQ(names, expected.at("state").template get<std::string>());

  Optimizer optimizer = regime.optimizer(model.parameters());
  Schedule schedule = regime.schedule ? regime.schedule(optimizer) : StepLR(optimizer, 1, 1);
  std::vector<double> losses;
  for (int64_t step = 0; step <= kSteps; ++step) {
    model.train(step < kSteps);
    const table::Draw x =
        regime.tokens > 0 ? table::Draw{shape, 0, regime.tokens, '<'} : table::Draw{shape, -2, 2, '%'};
    const Tensor logits = model.forward(x.make(step % 3)).flatten(0, -2);
    const Tensor loss = cross_entropy(
        logits, table::Draw{{logits.size(0)}, 0, static_cast<double>(logits.size(1)), '<'}.make(step % 3));
    losses.push_back(loss.item());
    optimizer.zero_grad();
    loss.backward();
    if (regime.clip) regime.clip(optimizer.parameters());
    optimizer.step();
    schedule.step();
  }
  EXPECT_MATCH(tensor(losses), tensor(expected.at("losses").template get<std::vector<double>>()), 1e-8);
}

void expect_for_mlp(const char* name, const Regime& regime) {
  expect_pytorchs_losses(name, Sequential{Linear(6, 9), ReLU(), Linear(9, 4)}, {7, 6}, regime);
}

Optimizer plain_sgd(const Tensors& all) { return SGD(all, {.lr = 0.1}); }

template <class Inner>
struct Calling : Module {
  Calling(Inner layer, std::type_identity_t<std::function<Tensor(Inner&, const Tensor&)>> how)
      : inner(add("inner", std::move(layer))), call(std::move(how)) {}
  Tensor forward(const Tensor& x) { return call(inner, x); }

  Inner& inner;
  std::function<Tensor(Inner&, const Tensor&)> call;
};

TEST(Trajectory, Optimizers) {
  expect_for_mlp("sgd", {plain_sgd});
  expect_for_mlp("momentum", {[](auto& all) {
                   return SGD(all, {.lr = 0.1, .momentum = 0.8, .dampening = 0.3, .weight_decay = 0.02});
                 }});
  expect_for_mlp("nesterov", {[](auto& all) { return make_optimizer("Nesterov", all, {.lr = 0.1}); }});
  expect_for_mlp("rmsprop_momentum", {[](auto& all) {
                   return RMSProp(all, {.lr = 0.003, .alpha = 0.9, .weight_decay = 0.1, .momentum = 0.5});
                 }});
  expect_for_mlp("adam_decay", {[](auto& all) {
                   return Adam(all, {.lr = 0.01, .betas = {0.8, 0.9}, .eps = 1e-3, .weight_decay = 0.1});
                 }});
  for (const char* name : {"rmsprop", "adam", "adamw", "adagrad"})
    expect_for_mlp(name, {[&](auto& all) { return make_optimizer(name, all); }});
  expect_for_mlp("adagrad_decay", {[](auto& all) { return Adagrad(all, {0.1, 0.05, 0.1, 0.2}); }});
  expect_for_mlp("groups", {[](auto& all) {
                   AdamW optimizer({all[0], all[1]}, {.lr = 0.02});
                   optimizer.add_param_group({all[2], all[3]}, {.weight_decay = 0.5});
                   return optimizer;
                 }});
}

TEST(Trajectory, SchedulesAndClipping) {
  expect_for_mlp("step", {plain_sgd, [](Optimizer& of) { return StepLR(of, 6, 0.5); }});
  expect_for_mlp("cosine",
                 {plain_sgd, [](Optimizer& of) { return CosineAnnealingLR(of, kSteps, {.final_factor = 0.1}); }});
  expect_for_mlp("exponential", {plain_sgd, [](Optimizer& of) { return ExponentialLR(of, 0.9); }});
  expect_for_mlp("multi_step", {plain_sgd, [](Optimizer& of) { return MultiStepLR(of, {3, 9, 9}, 0.5); }});
  expect_for_mlp("warm_up", {plain_sgd, [](Optimizer& of) { return LinearLR(of, 0.1, 8); }});
  expect_for_mlp("one_cycle", {.schedule = [](Optimizer& of) { return OneCycleLR(of, kSteps); }});
  expect_for_mlp("clip_norm", {plain_sgd, {}, [](const Tensors& all) { clip_grad_norm_(all, 0.5); }});
  expect_for_mlp("clip_value", {plain_sgd, {}, [](const Tensors& all) { clip_grad_value_(all, 0.03); }});
}

TEST(Trajectory, Activations) {
  Sequential model;
  [&](auto... activation) { ((model.append(Linear(4, 4)), model.append(std::move(activation))), ...); }(
      Sigmoid(), Tanh(), Softplus(), SiLU(), GELU(), LeakyReLU(), ELU(), Softmax(1), LogSoftmax(0), Identity());
  expect_pytorchs_losses("activations", model.clone(), {5, 4});
}

TEST(Trajectory, Convolutions) {
  expect_pytorchs_losses(
      "cnn",
      Sequential{Conv2d(1, 16, 5), MaxPool2d(2), BatchNorm2d(16), ReLU(), Conv2d(16, 32, 5), MaxPool2d(2),
                 BatchNorm2d(32), ReLU(), Flatten(), Linear(64, 128), BatchNorm1d(128), ReLU(), Linear(128, 10)}
          .clone(),
      {6, 1, 20, 17});
  expect_pytorchs_losses(
      "conv1d",
      Sequential{Conv1d(4, 6, 3, {2, 1, 2, 2, false}), BatchNorm1d(6, {1e-3, 0.3, false}), MaxPool1d(2),
                 AvgPool1d(3, {.stride = 1}), AvgPool2d({2, 1}), LayerNorm({3, 3}, {.bias = false})}
          .clone(),
      {3, 4, 21});
}

TEST(Trajectory, RecurrentLayers) {
  expect_pytorchs_losses(
      "lstm", Calling(LSTM(4, 9).clone(), [](LSTM& lstm, const Tensor& x) { return lstm(x).output; }), {6, 3, 4});
  expect_pytorchs_losses("lstm_stack",
                         Calling(LSTM(4, 5, {.num_layers = 2, .batch_first = true, .bidirectional = true}),
                                 [](LSTM& lstm, const Tensor& x) {
                                   const auto [output, state] = lstm(x, lstm(x).state);
                                   return output + mean(state.h * state.c);
                                 }),
                         {3, 6, 4});
  expect_pytorchs_losses(
      "gru",
      Calling(GRU(4, 9, {.num_layers = 2}), [](GRU& gru, const Tensor& x) { return gru(x, gru(x).state).output; }),
      {6, 3, 4});
  expect_pytorchs_losses("gru_unbatched",
                         Calling(GRU(4, 5, {.bias = false, .bidirectional = true}),
                                 [](GRU& gru, const Tensor& x) { return gru(x).output; }),
                         {6, 4});
}

TEST(Trajectory, VisionLayers) {
  expect_pytorchs_losses(
      "decoder",
      Sequential{ConvTranspose2d(4, 6, 3, {.stride = 2, .padding = 1, .output_padding = 1, .groups = 2}),
                 GroupNorm(2, 6), PReLU(6), Upsample({.scale_factor = 1.5, .mode = Interpolation::Bilinear}),
                 Conv2d(6, 8, {2, 3}, {.padding = "same", .padding_mode = PadMode::Reflect}),
                 InstanceNorm2d(8, {.affine = true, .track_running_stats = true}), Mish(), PixelShuffle(2),
                 AdaptiveAvgPool2d({3, 5}), RMSNorm(5)}
          .clone(),
      {3, 4, 2, 3});
  expect_pytorchs_losses("volumes",
                         Sequential{Unflatten(1, {2, 3}), Conv3d(2, 4, 2, {.padding = 1}), BatchNorm3d(4), Hardswish(),
                                    MaxPool3d(2, {.ceil_mode = true}), ConvTranspose3d(4, 2, 2), ReLU6(),
                                    AvgPool3d(2, {.stride = 1}), AdaptiveMaxPool3d({1, 2, 4}), GLU(), LogSigmoid()}
                             .clone(),
                         {3, 6, 4, 5});
}

TEST(Trajectory, CellsAndPlainRecurrences) {
  expect_pytorchs_losses("rnn",
                         Calling(RNN(4, 5, {.num_layers = 2, .bidirectional = true}).clone(),
                                 [](RNN& rnn, const Tensor& x) { return rnn(x).output; }),
                         {6, 3, 4});
  const auto twice = [](auto& cell, const Tensor& x) { return cell(x[1], cell(x[0])); };
  expect_pytorchs_losses("rnn_cell", Calling(RNNCell(4, 5, {.nonlinearity = Nonlinearity::ReLU}), twice), {2, 3, 4});
  expect_pytorchs_losses("gru_cell", Calling(GRUCell(4, 5).clone(), twice), {2, 3, 4});
  expect_pytorchs_losses(
      "lstm_cell",
      Calling(LSTMCell(4, 5, {.bias = false}), [&](LSTMCell& cell, const Tensor& x) { return twice(cell, x).h; }),
      {2, 3, 4});
}

TEST(Trajectory, TransformerLayers) {
  expect_pytorchs_losses("encoder_layer", TransformerEncoderLayer(6, 2, {.dim_feedforward = 9, .dropout = 0}).clone(),
                         {5, 3, 6});
  expect_pytorchs_losses(
      "decoder_layer",
      Calling(
          TransformerDecoderLayer(
              6, 2, {.dim_feedforward = 9, .dropout = 0, .activation = gelu, .batch_first = true, .norm_first = true}),
          [](TransformerDecoderLayer& layer, const Tensor& x) {
            return layer(x, 2 * x[{Slice(), Slice(1)}], {.is_causal = true});
          }),
      {3, 5, 6});
}

TEST(Trajectory, Attention) {
  expect_pytorchs_losses("embedding", Embedding(5, 4, {.padding_idx = 2}), {3, 6}, {.tokens = 5});
  expect_pytorchs_losses(
      "attention",
      Calling(MultiheadAttention(6, 2),
              [](MultiheadAttention& layer, const Tensor& x) {
                return layer(x, x[Slice(1)], x[Slice(0, 4)] * 2,
                             {arange(4) > arange(3).unsqueeze(1), sin(arange(120, kFloat64)).reshape({6, 5, 4})});
              }),
      {5, 3, 6});
  expect_pytorchs_losses("transformer", Transformer(7, 20, 12, 2, 2).clone(), {3, 20}, {.tokens = 7});
}

}  // namespace
}  // namespace backtape::nn
