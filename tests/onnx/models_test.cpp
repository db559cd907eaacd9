// Layers, whole models and the app's recipes.

#include "apps/examples/llama.h"
#include "apps/examples/transformer.h"
#include "apps/examples/unet.h"
#include "apps/mnist/classifier.h"
#include "tests/onnx/runtime.h"

namespace backtape {
namespace {

using testing::Contains, testing::ElementsAre, testing::IsSupersetOf, testing::Not;

/// Gives it weights and statistics that a mix-up would show in.
void stir(nn::Module& model) {
  for (auto& [name, values] : model.state_dict()) {
    if (is_floating(values.dtype()))
      values += name.ends_with("running_var") ? rand_like(values) : 0.1 * randn_like(values);
  }
  model.eval();
}

struct Models : OnnxTest {
  /// At a batch of 1, and then at others.
  void expect_layers(const std::string& name, nn::Sequential model, const Shape& example) {
    stir(model);
    expect_exports(name, [&](const Tensor& x) { return model(x); },
                   {example.inserted(0, 1), example.inserted(0, 2), example.inserted(0, 9)});
  }

  std::vector<std::string> weights_in(const std::string& name) const {
    const ::onnx::ModelProto model = opened(name);
    std::vector<std::string> names;
    for (const auto& stored : model.graph().initializer()) names.push_back(stored.name());
    return names;
  }
};

TEST_F(Models, EveryLayerOfOneTensorRuns) {
  using namespace nn;
  expect_layers("dense",
                Sequential{Flatten(), Linear(6, 8), BatchNorm1d(8), ReLU(), Dropout(0.3), Identity(),
                           Linear(8, 12, {.bias = false}), LayerNorm(12), GLU(), RMSNorm(6), Unflatten(1, {2, 3}),
                           LayerNorm({2, 3}), PReLU(2), Softmax(1), LogSoftmax(-1)},
                {2, 3});
  expect_layers("activations",
                Sequential{ELU(), Mish(), GELU(), GELUTanh(), SiLU(), Hardswish(), LeakyReLU(), Tanh(), LogSigmoid(),
                           Softplus(), ReLU6(), Sigmoid()},
                {7});
  expect_layers(
      "signals",
      Sequential{Conv1d(2, 4, 3, {.padding = 2, .padding_mode = PadMode::Reflect}), InstanceNorm1d(4, {.affine = true}),
                 MaxPool1d(2, {.stride = 3, .dilation = 3, .ceil_mode = true}),
                 ConvTranspose1d(4, 6, 3, {.stride = 2, .groups = 2}), AvgPool1d(2, {.padding = 1}),
                 AdaptiveMaxPool1d(5), AdaptiveAvgPool1d(3)},
      {2, 21});
  expect_layers(
      "images",
      Sequential{BatchNorm2d(3), Conv2d(3, 8, 4, {.padding = "same"}), GroupNorm(2, 8), Dropout2d(0.2), PixelShuffle(2),
                 MaxPool2d(3, {.stride = 2, .padding = 1, .ceil_mode = true}), Upsample({.scale_factor = 2}),
                 ConvTranspose2d(2, 3, 3, {.stride = 2, .padding = 1, .output_padding = 1}),
                 InstanceNorm2d(3, {.track_running_stats = true}),
                 AvgPool2d(3, {.padding = 1, .count_include_pad = false}), AdaptiveMaxPool2d(4), AdaptiveAvgPool2d(1)},
      {3, 5, 6});
  expect_layers("volumes",
                Sequential{Conv3d(1, 2, 2), BatchNorm3d(2), ConvTranspose3d(2, 2, 2, {.stride = 2}), InstanceNorm3d(2),
                           MaxPool3d(2), AvgPool3d(2, {.stride = 1}), AdaptiveAvgPool3d(2), AdaptiveMaxPool3d(1)},
                {1, 4, 5, 6});
}

TEST_F(Models, TheGraphReadsAsTheModelDoes) {
  using namespace nn;
  expect_layers("cnn",
                Sequential{Conv2d(1, 4, 3), BatchNorm2d(4), ReLU(), MaxPool2d(2), InstanceNorm2d(4), AvgPool2d(2),
                           Flatten(), LayerNorm(16), Linear(16, 3)},
                {1, 10, 10});
  EXPECT_THAT(ops_in("cnn"), ElementsAre("Conv", "BatchNormalization", "Relu", "MaxPool", "InstanceNormalization",
                                         "AveragePool", "Reshape", "LayerNormalization", "Gemm"));
  EXPECT_THAT(weights_in("cnn"),
              IsSupersetOf({"0.weight", "0.bias", "1.running_mean", "1.running_var", "7.bias", "8.weight"}));
  const ::onnx::ModelProto model = opened("cnn");
  for (const auto& edge : {model.graph().input(0), model.graph().output(0)})
    EXPECT_EQ(edge.type().tensor_type().shape().dim(0).dim_param(), "batch");
}

TEST_F(Models, WeightsKeepTheirNamesInPlainTiedFrozenAndSeparateModels) {
  struct Plain : nn::Module {
    Tensor& gain = add_parameter("gain", ones({3}));
    Tensor& shift = add_buffer("shift", randn({3}));
    nn::Linear& first = add("first", nn::Linear(3, 3));
    nn::Linear& second = add("second", nn::Linear(3, 3));
    Tensor forward(const Tensor& x) { return second(first(x * gain + shift)); }
  };
  Plain model;
  Plain other;
  model.second.weight = model.first.weight;
  model.requires_grad_(false);
  expect_exports("named", [&](const Tensor& x) { return other.forward(model.forward(x)); }, {{2, 3}, {5, 3}});
  EXPECT_THAT(weights_in("named"), testing::UnorderedElementsAre("gain", "shift", "first.weight", "first.bias",
                                                                 "second.bias", "gain_1", "shift_1", "first.weight_1",
                                                                 "first.bias_1", "second.weight", "second.bias_1"));
}

TEST_F(Models, RecurrentLayersAreOnnxsOwnAtAnyBatchAndLength) {
  nn::LSTM lstm(3, 4, {.num_layers = 2, .batch_first = true, .dropout = 0.5, .bidirectional = true});
  nn::GRU gru(8, 5, {.batch_first = true, .bidirectional = true});
  nn::GRU plain_gru(3, 2, {.bias = false});
  stir(lstm), stir(gru);
  const Function both = [&](const Tensors& x) {
    const Tensor lengths = x.size() > 1 ? x[1] : Tensor();
    const auto [hidden, state] = lstm(x[0], {}, lengths);
    const auto [output, last] = gru(hidden, Tensor(), lengths);
    return Tensors{output, last, state.h, state.c};
  };
  expect_exports("both", both, {{randn({1, 4, 3})}, {randn({4, 1, 3})}, {randn({3, 11, 3})}},
                 {.dynamic_axes = {{"input", {{1, "length"}}}}});
  const std::vector<std::string> ops = ops_in("both");
  EXPECT_EQ(std::ranges::count(ops, "LSTM"), 4);
  EXPECT_EQ(std::ranges::count(ops, "GRU"), 2);
  EXPECT_THAT(ops, Not(Contains(testing::AnyOf("Gemm", "MatMul", "Scan"))));
  EXPECT_THAT(weights_in("both"), IsSupersetOf({"weight_ih_l0", "weight_hh_l1_reverse", "bias_hh_l1"}));
  expect_exports("lengths", both, {{randn({2, 4, 3}), tensor({4, 2})}, {randn({3, 9, 3}), tensor({1, 9, 5})}},
                 {.dynamic_axes = {{"input0", {{1, "length"}}}}});
  expect_exports("steps_first", [&](const Tensor& x) { return plain_gru(x).output; }, {{5, 1, 3}, {5, 6, 3}},
                 {{1, "batch"}});
}

TEST_F(Models, CellsAndThePlainRnnAreComposed) {
  nn::RNN rnn(3, 4, {.batch_first = true, .bidirectional = true});
  nn::RNNCell first(8, 4);
  nn::GRUCell second(4, 4);
  nn::LSTMCell third(4, 2);
  const auto all = [&](const Tensor& x) { return third(second(first(rnn(x).output.mean(1)))).c; };
  expect_exports("cells", all, {{1, 5, 3}, {6, 5, 3}});
  EXPECT_ERROR(onnx::save(all, randn({1, 5, 3}), path_of("longer"), {.dynamic_axes = {{"input", {{1, "length"}}}}}),
               "depends on a free size");
}

TEST_F(Models, TransformersRunAtAnyBatchAndLength) {
  const onnx::Options options = {.input_names = {"tokens"}, .dynamic_axes = {{"tokens", {{1, "length"}}}}};
  const std::vector<Tensors> texts = {
      {randint(0, 11, {1, 16})}, {randint(0, 11, {4, 4})}, {randint(0, 11, {3, 1})}, {randint(0, 11, {2, 11})}};
  Transformer gpt(11, 16, 16, 4, 2);
  nn::Sequential rotary = llama(11, 32, 2);
  stir(gpt), stir(rotary);
  expect_exports("gpt", Function([&](const Tensors& x) { return Tensors{gpt(x[0])}; }), texts, options);
  expect_exports("llama", Function([&](const Tensors& x) { return Tensors{rotary(x[0])}; }), texts, options);

  nn::TransformerEncoderLayer encoder(8, 2, {.dim_feedforward = 16, .batch_first = true});
  nn::TransformerDecoderLayer decoder(8, 2, {.dim_feedforward = 16, .batch_first = true, .norm_first = true});
  stir(encoder), stir(decoder);
  const auto inputs = [](int64_t batch, int64_t source, int64_t target) {
    return Tensors{randn({batch, source, 8}), arange(source) >= arange(batch).unsqueeze(1), randn({batch, target, 8})};
  };
  const Function translated = [&](const Tensors& x) {
    return Tensors{
        decoder(x[2], encoder(x[0], {.key_padding_mask = x[1]}), {.is_causal = true}, {.key_padding_mask = x[1]})};
  };
  // The first example is wholly masked, and every size is the number of heads.
  expect_exports("translator", translated, {inputs(2, 2, 2), inputs(1, 7, 3), inputs(5, 3, 9)},
                 {.input_names = {"source", "padding", "target"},
                  .dynamic_axes = {{"source", {{1, "m"}}}, {"padding", {{1, "m"}}}, {"target", {{1, "n"}}}}});
}

TEST_F(Models, TheUNetRunsOnPicturesOfAnySize) {
  UNet unet(1, 8, 2);
  expect_exports("unet", [&](const Tensor& x) { return unet(x); }, {{1, 1, 16, 16}, {3, 1, 9, 22}, {2, 1, 31, 5}},
                 {{2, "height"}, {3, "width"}});
}

TEST_F(Models, TheRecipesTakeRawPixelsAndCarryTheirClasses) {
  write_bars(folder, 17, 16);
  const Tensor pixels = bars(7, 5, 17, 16).x.to(kFloat32);
  for (const std::string recipe : {"classic", "accurate", "cnn"}) {
    mnist(fmt::format("train --data bars --epochs 1 --recipe {0} --out {0}", recipe));
    EXPECT_EQ(mnist(fmt::format("export --model {0}/model.safetensors --onnx {0}.onnx --json", recipe)).json()["input"],
              "pixels");
    auto classifier = mnist::Classifier::load(folder / (recipe + "/model.safetensors"));
    const Tensor scaled =
        classifier.prepared(pixels, kFloat32) * (recipe == "classic" ? classifier.blueprint.input_scale : 1.0 / 255);
    expect_gives(recipe, {pixels}, {classifier.network(scaled)});
    EXPECT_EQ(opened(recipe).metadata_props(0).value(), R"(["0","1","2"])");
  }
  const std::string before = contents_of(folder / "cnn/model.safetensors");
  EXPECT_EQ(mnist("export --model cnn/model.safetensors --onnx cnn/model.safetensors").status, 2);
  EXPECT_EQ(contents_of(folder / "cnn/model.safetensors"), before);
}

TEST_F(Models, ATablesModelTakesRawNumbersWithGaps) {
  for (const double start : {0.0, 1.7e9}) {
    std::string table = "time,size,kind\n";
    for (int i = 0; i < 60; ++i)
      table += fmt::format("{},{},{}\n", start + i * 7 % 60 + 0.5, i % 7, i * 7 % 60 < 30 ? "early" : "late");
    const std::string name = start == 0 ? "near" : "far";
    folder.write("table.csv", table);
    mnist("train --data table.csv --out " + name);
    const auto said = mnist(fmt::format("export --model {0}/model.safetensors --onnx {0}.onnx --json", name)).json();
    EXPECT_EQ(said["input_type"], start == 0 ? "float32" : "float64");
    auto classifier = mnist::Classifier::load(folder / (name + "/model.safetensors"));
    const Tensor rows = tensor({{start + 3, 1.0}, {start + 55, std::nan("")}}, start == 0 ? kFloat32 : kFloat64);
    const Tensor logits = classifier.network(classifier.prepared(rows, kFloat64));
    EXPECT_MATCH(argmax(logits, 1), tensor({0, 1}));
    expect_gives(name, {rows}, {logits});
    EXPECT_EQ(opened(name).metadata_props(1).value(), R"(["time","size"])");
  }
}

}  // namespace
}  // namespace backtape
