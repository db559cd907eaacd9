// What is free, what is refused, and where ONNX's ops differ from ours.

#include "tests/onnx/runtime.h"

namespace backtape {
namespace {

struct Export : OnnxTest {
  /// It names the line, and leaves an earlier file alone.
  void expect_refuses(const TensorFunction& function, const Shape& shape, const char* pattern,
                      const onnx::Options& options = {}) {
    folder.write("kept.onnx", "earlier");
    EXPECT_THAT(error_of([&] { onnx::save(function, ones(shape), path_of("kept"), options); }),
                testing::AllOf(testing::ContainsRegex(pattern), HasSubstr("export_test.cpp:")));
    EXPECT_EQ(contents_of(path_of("kept")), "earlier");
    std::filesystem::remove(path_of("kept"));
  }

  void expect_on(const std::string& name, const TensorFunction& function, const Tensors& inputs) {
    expect_exports(name, Function([&](const Tensors& x) { return Tensors{function(x)}; }), {inputs});
  }
};

using T = const Tensor&;

TEST_F(Export, NoBatchSizeIsBakedIn) {
  for (const int64_t batch : {1, 2, 4}) {
    const auto expect_free = [&](const char* name, const TensorFunction& function) {
      expect_exports(fmt::format("{}{}", name, batch), function, {{batch, 4, 4}, {1, 4, 4}, {5, 4, 4}, {18, 4, 4}});
    };
    expect_free("flatten", [](T x) { return x.reshape(x.size(0), -1).reshape(-1, 2).unflatten(0, {x.size(0), 8}); });
    expect_free("state", [](T x) { return cat({zeros({x.size(0), 1, 4}), x, full({x.size(0), 2, 4}, x.size(0))}, 1); });
    expect_free("scaled", [](T x) { return x.sum(0) / x.size(0) + x / std::sqrt(x.size(0)) + 1.0 / x.size(0); });
    expect_free("pairs", [](T x) { return matmul(x.flatten(1), x.flatten(1).mT()) - 9 * eye(x.size(0)); });
    expect_free("rows", [](T x) { return x[{arange(x.size(0)), x.sum(2).argmax(1)}]; });
    expect_free("last", [](T x) { return x[-1] + x[x.size(0) - 1] + x[Slice(x.size(0) / 2)].sum(0); });
    expect_free("rolled", [](T x) { return x.roll(-7, 0); });
    expect_free("mapped", [](T x) { return vmap([](T one) { return matmul(one, one[0]).softmax(0); })(x); });
  }
}

TEST_F(Export, ConstantsFollowAFreeLength) {
  const std::vector<Shape> shapes = {{2, 6, 4}, {1, 1, 4}, {3, 2, 4}, {2, 75, 4}};
  const auto masked = [](T x) {
    Tensor mask = zeros({x.size(1), x.size(1)});
    mask.masked_fill_(triu(ones({x.size(1), x.size(1)}), 1) > 0, -INFINITY);
    return matmul((matmul(x, x.mT()) + mask).softmax(-1), x);
  };
  const auto placed = [](T x) {
    const Tensor angles = arange(x.size(1), kFloat32).unsqueeze(1) * tensor({0.1, 0.01});
    Tensor table = zeros({x.size(1), 4});
    table[{Slice(), Slice(0, None, 2)}] = sin(angles);
    table[{Slice(), Slice(1, None, 2)}] = cos(angles);
    return x + table;
  };
  expect_exports("masked", masked, shapes, {{1, "length"}});
  expect_exports("placed", placed, shapes, {{1, "length"}});
  expect_exports("spaced", [](T x) { return x * linspace(-1, 1, x.size(1)).unsqueeze(1); }, {{2, 6, 4}, {1, 41, 4}},
                 {{1, "length"}});
  // No size near the example's shows that a slice cuts.
  const auto cropped = [](T x) {
    const Tensor recent = x[{Slice(), Slice(-2000)}];
    return recent.amax(1) * recent.size(1) / x.size(1);
  };
  expect_exports("cropped", cropped, {{1, 8}, {2, 2500}}, {{1, "length"}});
}

TEST_F(Export, SeveralInputsAndOutputsHaveNames) {
  const auto function = [](T x, T centres, T scale) {
    const auto [distance, nearest] = min(cdist(x, centres), 1);
    return std::tuple(distance * scale, nearest, nearest, x, ones({2}));
  };
  onnx::save(function, {randn({4, 3}), randn({6, 3}), tensor(2.0)}, path_of("several"),
             {.input_names = {"x", "centres", "scale"},
              .output_names = {"distance", "nearest", "again", "same", "ones"},
              .metadata = {{"by", "us"}}});
  const Tensors inputs = {randn({9, 3}), randn({2, 3}), tensor(0.5)};
  auto results = function(inputs[0], inputs[1], inputs[2]);
  expect_gives("several", inputs, detail::take_tensors(results));
  const ::onnx::ModelProto model = opened("several");
  EXPECT_EQ(model.graph().input(1).name(), "centres");
  EXPECT_EQ(model.graph().output(2).name(), "again");
  EXPECT_EQ(model.metadata_props(0).value(), "us");
}

TEST_F(Export, OpsMeanWhatOursDoWhereOnnxsDiffer) {
  const Tensor edges = tensor({-INFINITY, -200.0, -2.5, -1.0, -1e-9, 0.0, 1e-9, 0.5, 2.5, 30.0, INFINITY});
  expect_on("padding_counts", [](T x) { return avg_pool1d(x, 2, {.padding = 1}); }, {full({1, 1, 2}, 3.0)});
  expect_on("no_third_window", [](T x) { return max_pool1d(x, 2, {.padding = 1, .ceil_mode = true}); },
            {-rand({1, 1, 3})});
  expect_on("nearest", [](T x) { return interpolate(x, {.size = 3}); }, {arange(5.0).reshape(1, 1, 5)});
  expect_on("halved", [](T x) { return interpolate(x, {.scale_factor = 0.5, .mode = Interpolation::Linear}); },
            {arange(5.0).reshape(1, 1, 5)});
  expect_on("integers", [](T x) { return stack({x / 2, x % -3, fmod(x, 3), x.relu(), x.floor(), x.pow(5)}); },
            {tensor({7, -7, 0})});
  expect_on("remainder", [](T x) { return stack({x % 3, x % -3}); }, {tensor({-1.0, 1.0, 6.0})});
  expect_on("bytes", [](T x) { return cat({x + x, pad(x, {1, 1}), maximum(x, 9), (x > 9) + (x > 0)}); },
            {tensor({200, 3}, kUInt8)});
  expect_on("relative", [](T x) { return stack({expm1(x), log1p(x)}) * 1e9; }, {tensor({1e-9, -1e-7})});
  expect_on(
      "edges",
      [](T x) { return stack({log1p(x), expm1(x), x.round(), x.trunc(), logsigmoid(x), softplus(x), nan_to_num(x)}); },
      {edges});
  expect_on("edge_pairs", [](T x) { return stack({atan2(x, x.unsqueeze(1)), logaddexp(x, x.unsqueeze(1))}); }, {edges});
  expect_on("ties", [](T x) { return cat({argmax(x, 1, true), argsort(x, 1), median(x, 1, true).indices}, 1); },
            {tensor({{1.0, 2.0, 1.0, 2.0, 1.0}})});
  expect_on("masked_row", [](T x, T mask) { return scaled_dot_product_attention(x, x, x, {.attn_mask = mask}); },
            {randn({1, 2, 3}), tensor({{{false, false}, {true, false}}})});
}

TEST_F(Export, WritesDerivativesAndOwnRulesGoThroughTheirOps) {
  const auto writing = [](Tensor x) {
    x *= 2;
    Tensor y = zeros_like(x.mT().contiguous().mT());
    y[{Slice(), 1}] = x.sum(1);
    y[-1] += 1;
    return y + x;
  };
  const auto forces = [](T x) {
    return value_and_grad(
               [](T at) { return sum(tanh(at[{Slice(), Slice(1)}] - at[{Slice(), Slice(0, -1)}]).square()); }, x)
        .derivative;
  };
  const auto straight_through = [](T x) { return record("relu", x.detach().round(), wrt(x, [](T g) { return g; })); };
  const auto compiled = compile([](T x) { return x * x.sigmoid(); });
  const std::vector<Shape> shapes = {{4, 3}, {1, 3}, {11, 3}};
  expect_exports("writing", [&](T x) { return writing(x.clone()); }, shapes);
  expect_exports("forces", forces, shapes);
  expect_exports("recorded", straight_through, shapes);
  expect_exports("compiled", [&](T x) { return compiled(x); }, shapes);
  const Tensor example = ones({2, 3});
  onnx::save(writing, example, path_of("changes_its_input"));
  EXPECT_MATCH(example, ones({2, 3}));
  expect_gives("changes_its_input", {ones({5, 3})}, {writing(ones({5, 3}))});
}

TEST_F(Export, WhatAFileCannotHoldIsRefusedWithItsOpAndLine) {
  nn::Dropout dropout(0.2);
  nn::BatchNorm norm(3);
  const TensorFunction own = custom_op("relu", [](T x) { return 2 * x; }, [](T g, T, T) { return g; });
  expect_refuses([](T x) { return lgamma(x); }, {2, 3}, "^lgamma: .*no counterpart");
  expect_refuses(own, {2, 3}, "^relu: .*no counterpart");
  expect_refuses([](T x) { return x.sum().item() > 0 ? x : -x; }, {2, 3}, "cannot be read inside the export");
  expect_refuses([&](T x) { return dropout(x); }, {2, 3}, "^dropout: .*eval\\(\\)");
  expect_refuses([&](T x) { return norm(x); }, {2, 3}, "^batch_norm: .*eval\\(\\)");
  EXPECT_MATCH(norm.running_mean, zeros({3}));
  EXPECT_EQ(norm.num_batches_tracked.item(), 0);
  expect_refuses([](T x) { return rand(x.shape()); }, {2, 3}, "random");
}

TEST_F(Export, WhatFollowsTheBatchInAnotherWayIsRefused) {
  const auto looped = [](T x) {
    Tensors rows;
    for (int64_t i = 0; i < x.size(0); ++i) rows.push_back(x[i].exp());
    return stack(rows);
  };
  const auto filled = [](T x) {
    std::vector<float> squares;
    for (int64_t i = 0; i < x.size(0); ++i) squares.push_back(static_cast<float>(i * i));
    return x.sum(1) + tensor(squares);
  };
  for (const int64_t batch : {1, 4}) {
    expect_refuses(looped, {batch, 3}, "depends on a free size");
    expect_refuses(filled, {batch, 3}, "^add: .*cannot follow");
    expect_refuses([](T x) { return x.size(0) == 1 ? x.exp() : x.sin(); }, {batch, 3}, "sin at .* exp at ");
    expect_refuses([](T x) { return x * (x.size(0) == 1 ? 2 : 3); }, {batch, 3}, "depends on a free size");
    expect_refuses([](T x) { return x.size(0) > 64 ? x : -x; }, {batch, 3}, "depends on a free size");
    expect_refuses([](T x) { return x * std::log(x.size(0)); }, {batch, 3}, "^mul: .*cannot follow");
    expect_refuses([&](T x) { return x.reshape(batch, 3); }, {batch, 3}, "cannot be free.*reshape");
  }
  expect_exports("fixed", looped, {{4, 3}}, {{0, ""}});
}

TEST_F(Export, BadOptionsAreNamed) {
  const auto negated = [](T x) { return -x; };
  expect_refuses(negated, {2}, "2 names for 1 input", {.input_names = {"a", "b"}});
  expect_refuses(negated, {2}, "a name of its own", {.input_names = {"a"}, .output_names = {"a"}});
  expect_refuses(negated, {2}, "names \"x\", but", {.dynamic_axes = {{"x", {{0, "n"}}}}});
  expect_refuses(negated, {2}, "out of range", {.dynamic_axes = {{"input", {{1, "n"}}}}});
  expect_refuses(negated, {2, 3}, "sizes 2 and 3", {.dynamic_axes = {{"input", {{0, "n"}, {1, "n"}}}}});
  expect_refuses(negated, {0}, "is empty");
  const Tensor huge = zeros({}).expand({600'000'000});
  expect_refuses([&](T x) { return x + huge[Slice(0, 1)]; }, {2}, "at most 2,140 MB");
  EXPECT_ERROR(onnx::save(negated, ones({2}), folder / "no/folder.onnx"), "no/folder.onnx");
}

}  // namespace
}  // namespace backtape
