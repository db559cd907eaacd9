#include <thread>

#include "tests/support/support.h"

namespace backtape {
namespace {

using testing::ContainsRegex;

Tensor looped(const TensorFunction& function, const Tensor& batch) {
  Tensors results;
  for (const Tensor& example : unbind(batch)) results.push_back(function(example));
  return stack(results);
}

TEST(Vmap, TheMappedAxisIsNotTakenForTheExamples) {
  const Tensor x = tensor({1.0, 2.0});
  EXPECT_MATCH(vmap([](const Tensor& a) { return a + ones({2}); })(x), tensor({{2, 2}, {3, 3}}));
  EXPECT_MATCH(vmap([](const Tensor& a) { return sum(a); })(x), x);
  EXPECT_MATCH(vmap([](const Tensor& a) { return matmul(a, a); })(tensor({{1.0, 2.0}, {3.0, 4.0}})), tensor({5, 25}));
  EXPECT_MATCH(vmap([](const Tensor&) { return tensor(7); })(ones({3})), tensor({7, 7, 7}));
  EXPECT_EQ(vmap([](const Tensor& a) { return a * ones({2}); })(x.to(kFloat64)).dtype(), kFloat32);
  EXPECT_ERROR(vmap([](const Tensor& a) { return tril(a); })(ones({2, 2})), "needs a matrix");
  EXPECT_ERROR(vmap([](const Tensor& a) { return a.expand({2}); })(ones({1, 1, 2})), "[1, 2]");
  EXPECT_ERROR(vmap([](const Tensor& a) { return a.reshape(Shape::filled(8, 1)); })(x), "at most 8 axes");
}

TEST(Vmap, TakesAxesChunksAndAnyArguments) {
  const Tensor x = randn({3, 7});
  const Tensor w = randn({3});
  const auto function = [](const Tensor& column, const Tensor& weights, double gain) {
    return std::tuple(gain * column * weights, sum(weights), max(column, 0));
  };
  for (const int64_t chunk_size : {0, 1, 3, 100}) {
    const auto [scaled, total, best] =
        vmap(function, {.in_dims = {1, None, None}, .out_dims = {-1, None, 0, 0}, .chunk_size = chunk_size})(x, w, 2.0);
    EXPECT_MATCH(scaled, 2 * x * w.unsqueeze(1));
    EXPECT_MATCH(total, sum(w));
    EXPECT_MATCH(best.indices, argmax(x, 0));
  }
  const auto product = [](const Tensor& a, const Tensor& b) { return a * b; };
  EXPECT_MATCH(vmap(vmap(product, {.in_dims = {None, 0}}), {.in_dims = {0, None}})(w, x[0]), w.unsqueeze(1) * x[0]);
  EXPECT_EQ(vmap([](const Tensor& a) { return softmax(a, 0); })(zeros({0, 4})).shape(), Shape(0, 4));

  EXPECT_THAT(error_of([&] { vmap(product)(w, x[0]); }), ContainsRegex("^vmap: argument 1 .* 7 examples.*vmap_test"));
  EXPECT_ERROR(vmap(product)(w, tensor(1.0)), "no axes to map");
  EXPECT_ERROR(vmap(product, {.in_dims = {0}})(w, w), "each of the 2 arguments");
  EXPECT_ERROR(vmap(product, {.in_dims = {None, None}})(w, w), "no tensor is mapped");
  EXPECT_ERROR(vmap(product, {.out_dims = {None}})(w, w), "differs between the examples");
  EXPECT_ERROR(vmap(product, {.in_dims = 1})(w, w), "axis 1");
}

TEST(Vmap, AChunkSizeBoundsTheMemory) {
  const Tensor x = ones({64, 100});
  const auto peak_with = [&](int64_t chunk_size) {
    int64_t peak = 0;
    const int64_t before = memory_allocated();
    const auto wasteful = [&](const Tensor& row) {
      const Tensor outer = row.unsqueeze(1) * row;
      peak = std::max(peak, memory_allocated() - before);
      return sum(outer);
    };
    return vmap(wasteful, {.chunk_size = chunk_size})(x), peak;
  };
  EXPECT_LT(peak_with(4), peak_with(0) / 12);
}

TEST(Vmap, EachOutputHasMemoryOfItsOwn) {
  const Tensor x = tensor({1.0, 2.0});
  Tensors outputs = vmap([](const Tensor& a) { return Tensors{a, a + 1, tensor(5.0)}; })(x);
  const auto twice = vmap([](const Tensor& a) {
    const Tensor b = a + 1;
    return std::pair(b, b);
  })(x);
  for (const Tensor& output : {outputs[0], outputs[2], twice.first}) output[0] = 0;
  EXPECT_MATCH(stack({x, outputs[2], twice.second}), tensor({{1, 2}, {0, 5}, {2, 3}}));
}

TEST(Vmap, EachExampleDrawsItsOwnNumbers) {
  const Tensor shared = ones({50});
  const auto dropped = [&](const Tensor&) { return dropout(shared, 0.3); };
  EXPECT_MATCH((manual_seed(1), vmap(dropped)(zeros({4}))), (manual_seed(1), looped(dropped, zeros({4}))));
  const Tensor orders = vmap([](const Tensor&) { return randperm(20); })(zeros({2}));
  EXPECT_MATCH(sort(orders, 1).values, arange(20).expand({2, 20}));
  EXPECT_FALSE(equal(orders[0], orders[1]));
  Generator own(5);
  const Tensor noise = vmap([&](const Tensor& a) { return a + randn({}, own); })(zeros({2}));
  EXPECT_NE(noise[0].item(), noise[1].item());
  const auto seeded_inside = [](const Tensor& a) {
    Generator fresh(5);
    return a + rand({3}, fresh);
  };
  EXPECT_MATCH(vmap(seeded_inside)(zeros({2})), looped(seeded_inside, zeros({2})));
  EXPECT_MATCH(vmap([](const Tensor& p) { return multinomial(p, 2, true); })(eye(3)), tensor({{0, 0}, {1, 1}, {2, 2}}));
  EXPECT_ERROR(vmap([](const Tensor& p) { return bernoulli(p); })(tensor({0.5, 2.0})), "outside [0, 1]");
}

TEST(Vmap, NoValueCanBeReadOrEscape) {
  Tensor kept;
  const auto reading = [&](const Tensor& x) {
    kept = x.detach() + 1;
    EXPECT_THAT(error_of([&] { kept.item(); }), ContainsRegex("cannot be read inside the vmap.*called at .*vmap_test"));
    EXPECT_ERROR(kept.to_vector<float>(), "cannot be read");
    EXPECT_ERROR(kept.span<float>(), "cannot be read");
    EXPECT_ERROR(kept.mutable_data_ptr(), "cannot be read");
    EXPECT_ERROR(all_finite(kept), "cannot be read");
    EXPECT_ERROR(equal(kept, kept), "cannot be read");
    EXPECT_ERROR(to_string(kept), "cannot be read");
    EXPECT_THAT(error_of([&] { x[x > 0]; }), ContainsRegex("^index: the size .*vmap_test"));
    std::thread([&] { EXPECT_ERROR(exp(x), "on another thread"); }).join();
    return x;
  };
  vmap(reading)(ones({2, 1}));
  EXPECT_ERROR(kept * 2, "after that had ended");
  EXPECT_ERROR(kept.item(), "cannot be read");
}

TEST(Vmap, AWriteIntoATensorMadeInsideIsPure) {
  const auto writing = [](const Tensor& x) {
    Tensor total = zeros({3}, kFloat64);
    total += x;
    Tensor table = ones({2, 3}, kFloat64);
    table[0] = total;
    for (int64_t i = 1; i < 3; ++i) table[{1, i}] = table[{1, i - 1}] * 2 + x[i];
    table.mT()[0] *= sum(x);
    return table.masked_fill_(table > 1, 0.5) * total;
  };
  const Tensor x = randn({4, 3}, kFloat64).requires_grad_();
  EXPECT_MATCH(vmap(writing)(x), looped(writing, x), 1e-12);
  EXPECT_MATCH(vmap(writing, {.in_dims = 1})(x.mT().contiguous()), looped(writing, x), 1e-12);
  const auto slope = [&](const Tensor& row) { return grad(sum(square(writing(row))), row); };
  EXPECT_MATCH(vmap(slope)(x), looped(slope, x), 1e-12);
  EXPECT_MATCH(grad(sum(square(vmap(writing)(x))), x), looped(slope, x), 1e-12);
}

TEST(Vmap, AnyOtherWriteIsRefusedAndChangesNothing) {
  Tensor outside = zeros({2});
  const Tensor x = ones({3, 2});
  EXPECT_THAT(error_of([&] { vmap([&](const Tensor& a) { return outside += a; })(x); }),
              ContainsRegex("^\\+=: vmap cannot follow.*vmap_test"));
  EXPECT_ERROR(vmap([&](const Tensor& a) { return outside += 1, a; })(x), "from outside");
  EXPECT_ERROR(vmap([&](const Tensor& a) { return outside.mutable_span<float>()[0] = 1, a; })(x), "from outside");
  EXPECT_ERROR(vmap([](Tensor a) { return a *= 2; })(x), "from outside");
  EXPECT_ERROR(vmap([](Tensor& a) { return a = a * 2; })(x), "assigned to an argument");
  const auto through_an_alias = [](const Tensor& a) {
    Tensor y = zeros({2});
    Tensor alias = y.detach();
    return y += a, alias;
  };
  EXPECT_ERROR(vmap(through_an_alias)(x), "take it again");
  nn::BatchNorm norm(2);
  EXPECT_ERROR(vmap([&](const Tensor& a) { return norm(a); })(ones({2, 3, 2})), "call eval()");
  EXPECT_MATCH(cat({outside, norm.running_mean, x[0]}), tensor({0, 0, 0, 0, 1, 1}));
  EXPECT_EQ(norm.num_batches_tracked.item(), 0);
}

TEST(Vmap, GivesAGradientForEachExample) {
  const Tensor w = leaf(3.0);
  EXPECT_MATCH(vmap([&](const Tensor& x) { return grad(w * (w * x), w); })(tensor({1.0, 2.0})), tensor({6, 12}));
  const Tensor logits = leaf({0.0, 0.0});
  const auto by_logits = [&](const Tensor& label) { return grad(nn::cross_entropy(logits, label), logits); };
  EXPECT_MATCH(vmap(by_logits)(tensor({0, 1})), tensor({{-0.5, 0.5}, {0.5, -0.5}}));
  EXPECT_ERROR(vmap(by_logits)(tensor({0, 2})), "label 2 is out of range");
  const auto through_the_argument = [&](const Tensor& x) { return grad(x * w, w, {.retain_graph = true}); };
  EXPECT_MATCH(vmap(through_the_argument)(w * tensor({1.0, 2.0})), tensor({6, 12}));

  EXPECT_THAT(error_of([&] { vmap([&](const Tensor& x) { return (w * x).backward(), x; })(ones({2})); }),
              ContainsRegex("^backward: .*use grad.*vmap_test"));
  EXPECT_ERROR(vmap([&](const Tensor& x) { return w.set_grad(tensor(1.0)), x; })(ones({2})), "inside vmap");
  EXPECT_ERROR(
      vmap([&](const Tensor& x) { return (w * x).register_hook([](const Tensor& g) { return g; }), x; })(ones({2})),
      "inside vmap");
  EXPECT_FALSE(w.grad().defined());
}

TEST(Vmap, ANoGradGuardStopsGradientsAndTangentsButNotBatching) {
  const auto partly_frozen = [](const Tensor& x) { return x * unrecorded([&] { return square(x); }); };
  const Tensor x = leaf({1.0, 2.0});
  EXPECT_MATCH(grad(sum(vmap(partly_frozen)(x)), x), tensor({1, 4}));
  EXPECT_MATCH(jvp(vmap(partly_frozen), x, ones({2})).derivative, tensor({1, 4}));
  EXPECT_MATCH(vmap([&](const Tensor& a) { return jvp(partly_frozen, a, tensor(1.0)).derivative; })(x), tensor({1, 4}));
}

TEST(Vmap, RunsEveryLayerAroundGrad) {
  struct Everything : nn::Layer<Everything> {
    nn::Embedding& embedding = add("embedding", nn::Embedding(9, 4));
    nn::Sequential& images = add(
        "images", nn::Sequential(nn::Conv2d(1, 2, 3, {.padding = 1}), nn::BatchNorm(2), nn::GELU(), nn::MaxPool2d(2),
                                 nn::AvgPool2d(1), nn::Dropout(0.2), nn::Flatten(), nn::Linear(12, 4)));
    nn::Conv1d& conv = add("conv", nn::Conv1d(6, 6, 1));
    nn::LSTM& lstm = add("lstm", nn::LSTM(4, 2, {.bidirectional = true}));
    nn::GRU& gru = add("gru", nn::GRU(4, 4));
    nn::MultiheadAttention& attention = add("attention", nn::MultiheadAttention(4, 2));
    nn::LayerNorm& norm = add("norm", nn::LayerNorm(4));
    Tensor forward(const Tensor& tokens) {
      const Tensor x = checkpoint([&](const Tensor& h) { return norm(attention(gru(lstm(conv(h)).output).output)); },
                                  embedding(tokens));
      return images(x.reshape({1, 1, 6, 4}))[0];
    }
  } model;
  model.to(kFloat64);
  model.eval();
  const auto gradients = [](Everything& net, const Tensor& tokens, const Tensor& label) {
    return grad(nn::cross_entropy(net(tokens), label), net.parameters());
  };
  const Tensor tokens = randint(0, 9, {3, 6});
  const Tensor labels = tensor({0, 3, 1});
  const auto compiled_inside = compile(gradients);
  const auto compiled_outside = compile(vmap(gradients));
  for (const Tensors& found : {vmap(gradients)(model, tokens, labels), vmap(compiled_inside)(model, tokens, labels),
                               compiled_outside(model, tokens, labels)}) {
    for (int64_t example = 0; example < 3; ++example) {
      for (size_t i = 0; const Tensor& expected : gradients(model, tokens[example], labels[example]))
        EXPECT_MATCH(found[i++][example], expected, 1e-10);
    }
  }
}

TEST(Vmap, ObserversSeeTheWholeBatch) {
  const AnomalyGuard guard;
  EXPECT_THAT(error_of([] { vmap([](const Tensor& x) { return log(x) + 1; })(tensor({1.0, -1.0})); }),
              ContainsRegex(R"(^log: .*NaN at element \[1\].*vmap_test)"));
}

}  // namespace
}  // namespace backtape
