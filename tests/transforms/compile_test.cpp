#include "tests/support/support.h"

namespace backtape {
namespace {

using testing::ContainsRegex;
using testing::Not;

Tensor global;
double global_number = 0;
int calls = 0;

int64_t count_of(const std::string& text, const std::string& word) {
  int64_t count = 0;
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

TEST(Compile, TracesTwiceForEachSignatureAndKeepsABoundedNumber) {
  const auto scaled = compile([](const Tensor& x, double gain) { return ++calls, gain * x; });
  calls = 0;
  for (int round = 0; round < 5; ++round) {
    EXPECT_MATCH(scaled(ones({2}), 1.0), ones({2}));
    EXPECT_MATCH(scaled(ones({2}), 2.0), full({2}, 2));
    EXPECT_MATCH(scaled(ones({3}), 2.0), full({3}, 2));
    EXPECT_EQ(scaled(ones({3}, kFloat64), 2.0).dtype(), kFloat64);
    EXPECT_TRUE(scaled(ones({3}).requires_grad_(), 2.0).requires_grad());
    EXPECT_FALSE(unrecorded([&] { return scaled(ones({3}).requires_grad_(), 2.0); }).requires_grad());
  }
  EXPECT_EQ(calls, 12);
  const auto held_after = [&](int count) {
    for (int i = 0; i < count; ++i) scaled(ones({2}), 0.5 + i);
    return memory_allocated();
  };
  const int64_t held = held_after(100);
  EXPECT_EQ(held_after(300), held);
}

TEST(Compile, RefusesCapturesAtCompileTime) {
  const auto capturing = [gain = 2](const Tensor& x) { return gain * x; };
  const auto plain = [](const Tensor& x) { return x; };
  EXPECT_FALSE(detail::kIsStateless<decltype(vmap(capturing))> ||
               detail::kIsStateless<std::decay_t<decltype(capturing)>>);
  EXPECT_TRUE(detail::kIsStateless<decltype(vmap(compile(plain)))>);
}

TEST(Compile, GivesSeveralOutputsThatShareNoMemory) {
  const auto function = compile([](const Tensors& list) {
    const Tensor y = list[0] * list[1];
    return std::tuple(y, y, list[0], Tensors{ones({100}), Tensor()}, y.mT().contiguous());
  });
  const Tensors inputs = {full({10, 10}, 2.0), full({10, 10}, 3.0)};
  for (int round = 0; round < 3; ++round) {
    const auto [first, second, same, others, turned] = function(inputs);
    EXPECT_EQ(sum(first).item() + sum(same).item() + sum(others[0]).item(), 900);
    for (const Tensor& output : {first, same, others[0]}) output.zero_();
    EXPECT_EQ(sum(second).item(), 600);
    EXPECT_FALSE(others[1].defined());
    EXPECT_TRUE(turned.is_contiguous());
  }
}

TEST(Compile, CallsShareNoBuffersAndAreOneEntryEach) {
  const auto squared = compile([](const Tensor& x) { return x * x; });
  for (const Shape& shape : {Shape(), Shape(1000)}) {
    const Tensor a = full(shape, 3.0).requires_grad_();
    const Tensor b = full(shape, 4.0).requires_grad_();
    const Tensor first = squared(a);
    const Tensor total = sum(first + squared(b));
    total.backward({.retain_graph = true});
    total.backward();
    EXPECT_MATCH(stack({a.grad(), b.grad(), first}, -1), tensor({12, 16, 9}).expand(shape.inserted(shape.size(), 3)));
  }
  const Profiler profiler;
  compile([](const Tensor& x) { return exp(x) * x + 1; })(leaf(1.0)).backward();
  ASSERT_EQ(profiler.rows().size(), 2);
  EXPECT_EQ(profiler.rows()[0].op, "compiled");
}

TEST(Compile, ATensorThatItReadsIsALiveInput) {
  const auto weighted = compile([](const Tensor& x) { return ++calls, global * x; });
  global = tensor(2.0);
  const Tensor x = tensor(5.0);
  calls = 0;
  for (int round = 0; round < 3; ++round) EXPECT_EQ(weighted(x).item(), 10);
  global.fill_(3);
  EXPECT_EQ(weighted(x).item(), 15);
  EXPECT_EQ(calls, 2);
  global.requires_grad_();
  EXPECT_EQ(grad(weighted(x), global).item(), 5);
  Tensor old = global;
  global = tensor(4.0);
  for (int round = 0; round < 3; ++round) EXPECT_EQ(weighted(x).item(), 20);
  std::swap(global, old);
  for (int round = 0; round < 3; ++round) EXPECT_EQ(weighted(x).item(), 15);
  global.set_data(tensor(0.5, kFloat64));
  EXPECT_EQ(weighted(x).dtype(), kFloat64);
  const auto through_the_global = [&](const Tensor& example) { return global = example, weighted(x); };
  EXPECT_MATCH(vmap(through_the_global)(tensor({1.0, 2.0})), tensor({5, 10}));
  global = Tensor();
}

TEST(Compile, ANumberThatChangesUnseenIsFound) {
  const auto shifted = compile([](const Tensor& x) { return x + global_number; });
  global_number = 1;
  EXPECT_EQ(shifted(tensor(0.0)).item(), 1);
  global_number = 2;
  EXPECT_THAT(error_of([&] { shifted(tensor(0.0)); }),
              ContainsRegex("^compile: .* add at .*compile_test.*1.*2.*as an argument"));
  global_number = 1;
  shifted(tensor(0.0));
  global_number = 3;
  const AnomalyGuard guard;
  EXPECT_ERROR(shifted(tensor(0.0)), "something else");
}

TEST(Compile, BorrowedMemoryIsReadInEachCall) {
  const auto shifted = compile([](const Tensor& x) { return x + from_blob(std::span(&global_number, 1), {1}); });
  for (const double number : {1, 1, 1, 2}) EXPECT_EQ((global_number = number, shifted(tensor(0.0)).item()), number);
}

TEST(Compile, AWatchedNumberAndATableThatIsFilledOnceAreFollowed) {
  static const Watched gain(1);
  static Tensor table;
  table = Tensor();
  const auto function = compile([](const Tensor& x) {
    if (!table.defined()) table = ones({2});
    return gain.get() * x * table;
  });
  for (int round = 1; round < 8; ++round) {
    gain.set(round > 4 ? 2 : 1);
    EXPECT_MATCH(function(tensor(1.0)), full({2}, round * gain.get()));
    table += 1;
  }
}

TEST(Compile, AModuleIsFollowedThroughModesHooksAndReplacements) {
  static nn::Sequential shared(nn::Linear(2, 50), nn::Dropout(0.3));
  const auto as_argument = compile([](nn::Sequential& model, const Tensor& x) { return model(x); });
  const auto as_global = compile([](const Tensor& x) { return shared(x); });
  const Tensor x = randn({3, 2});
  const auto expect_as_eager = [&] {
    for (std::uint64_t seed = 0; seed < 3; ++seed) {
      const Tensor expected = (manual_seed(seed), shared(x));
      const std::uint64_t state = default_generator().state();
      EXPECT_MATCH((manual_seed(seed), as_argument(shared, x)), expected);
      EXPECT_EQ(default_generator().state(), state);
      EXPECT_MATCH((manual_seed(seed), as_global(x)), expected);
    }
  };
  expect_as_eager();
  shared.eval();
  expect_as_eager();
  const HookHandle hook =
      shared.at<nn::Linear>(0).register_forward_hook([](const Tensor&, const Tensor& y) { return -y; });
  expect_as_eager();
  hook.remove();
  expect_as_eager();
  shared.replace("0", nn::Linear(2, 7));
  expect_as_eager();
  shared.replace("1", nn::Tanh());
  expect_as_eager();
  shared.append(nn::ReLU());
  expect_as_eager();
  shared.at<nn::Linear>(0).bias = ones({7});
  expect_as_eager();
  nn::Sequential other(nn::Linear(2, 7));
  EXPECT_MATCH(as_argument(other, x), other(x));
}

TEST(Compile, AChangeDeepInsideAPlainModuleIsFollowed) {
  struct Inner : nn::Module {
    nn::LeakyReLU& bend = add("bend", nn::LeakyReLU(0.5));
  };
  struct Outer : nn::Module {
    Inner& inner = add("inner", Inner());
  } model;
  const auto run = compile([](Outer& outer, const Tensor& x) { return outer.inner.bend.forward(x); });
  for (int round = 0; round < 3; ++round) EXPECT_EQ(run(model, tensor(-4.0)).item(), -2);
  model.replace("inner.bend", nn::LeakyReLU(0.25));
  EXPECT_EQ(run(model, tensor(-4.0)).item(), -1);
}

TEST(Compile, NoBranchOnValuesIsFrozen) {
  const auto branching = compile([](const Tensor& x) { return sum(x).item() > 0 ? 2 * x : -x; });
  EXPECT_THAT(error_of([&] { branching(tensor(1.0)); }),
              ContainsRegex("cannot be read inside the compile.*called at .*compile_test"));
  global = tensor(1.0);
  EXPECT_ERROR(compile([](const Tensor& x) { return x * global.item(); })(tensor(1.0)), "cannot be read");
  EXPECT_ERROR(compile([](const Tensor& x) { return x * global.detach().to_vector<float>()[0]; })(tensor(1.0)),
               "cannot be read");
  EXPECT_ERROR(compile([](const Tensor& x) { return x * rand({}).item(); })(tensor(1.0)), "cannot be read");
  EXPECT_ERROR(compile([](const Tensor& x) { return x * default_generator().uniform(); })(tensor(1.0)), "generator");
  EXPECT_ERROR(compile([](const Tensor& x) { return manual_seed(77), x + rand({}); })(tensor(1.0)), "generator");
  EXPECT_ERROR(compile([](const Tensor& x) { return x.grad(); })(leaf(1.0)), "pass it as an argument");
  EXPECT_ERROR(compile([](const Tensor& x) { return x.backward(), x; })(leaf(1.0)), "use grad(");
  EXPECT_EQ(compile([](const Tensor& x) { return x * sum(arange(4)).item(); })(tensor(1.0)).item(), 6);
  compile([](const Tensor& x) { return global = x + 1; })(tensor(1.0));
  EXPECT_ERROR(global * 2, "after that had ended");
  global = Tensor();

  const auto loss =
      compile([](const Tensor& logits, const Tensor& labels) { return nn::cross_entropy(logits, labels); });
  for (const Tensor& labels : {tensor({0, 1}), tensor({1, 1}), tensor({0, -100})})
    EXPECT_MATCH(loss(zeros({2, 2}), labels), tensor(0.693147));
  EXPECT_THAT(error_of([&] { loss(zeros({2, 2}), tensor({0, 2})); }),
              ContainsRegex("^cross_entropy: label 2 is out of range.*compile_test"));
  const auto unused = compile([](const Tensor& x, const Tensor& i) { return x[i], x; });
  for (int round = 0; round < 2; ++round) unused(ones({2}), tensor({1}));
  EXPECT_ERROR(unused(ones({2}), tensor({2})), "out of range");
}

TEST(Compile, AliasingMayDifferFromTheTracedCalls) {
  const auto difference = compile([](const Tensor& a, const Tensor& b) { return a - b; });
  const Tensor one = tensor(1.0);
  EXPECT_EQ(difference(one, one).item(), 0);
  EXPECT_EQ(difference(tensor(5.0), tensor(3.0)).item(), 2);
  const auto doubling = compile([](Tensor a, const Tensor& b) { return (a *= 2) + b; });
  for (int round = 0; round < 3; ++round) {
    const Tensor a = tensor(1.0);
    EXPECT_EQ(doubling(a, one).item(), 3);
    EXPECT_EQ(a.item(), 2);
  }
  EXPECT_EQ(doubling(one, one).item(), 4);

  const auto slope = compile([](const Tensor& a, const Tensor& b) { return grad(a * b, a); });
  const Tensor w = leaf(3.0);
  for (int round = 0; round < 3; ++round) EXPECT_EQ(slope(w, leaf(5.0)).item(), 5);
  EXPECT_EQ(slope(w, w).item(), 6);
  EXPECT_EQ(slope(w, w * 2).item(), 12);
}

TEST(Compile, AWriteToATensorFromOutsideHappensOnceInEachCall) {
  nn::BatchNorm norm(1);
  nn::BatchNorm twin(1);
  const auto run = compile([](nn::BatchNorm& layer, const Tensor& x) { return layer(layer(x) * x); });
  for (int round = 0; round < 3; ++round) {
    const Tensor x = randn({4, 1}).requires_grad_();
    EXPECT_MATCH(grad(sum(run(norm, x)[0]), x), grad(sum(twin(twin(x) * x)[0]), x), 1e-4);
    for (const auto& [name, value] : twin.state_dict()) EXPECT_MATCH(norm.state_dict().at(name), value) << name;
  }
  const auto shift = compile([](Tensor memory, const Tensor& x) {
    const Tensor last = memory[1];
    memory[1] = memory[0];
    memory[0] = x;
    return memory[0] *= 2, last + memory[0];
  });
  const Tensor memory = zeros({2});
  for (int round = 1; round < 5; ++round) EXPECT_EQ(shift(memory, tensor(1.0 * round)).item(), 4 * round - 2);
  EXPECT_MATCH(memory, tensor({8, 6}));
  EXPECT_ERROR(shift(memory, leaf(1.0)), "cannot record a change");
  EXPECT_ERROR(vmap(shift, {.in_dims = {None, 0}})(memory, ones({2})), "vmap cannot follow");
  EXPECT_MATCH(memory, tensor({8, 6}));
}

TEST(Compile, AWriteIntoATensorMadeInsideIsPure) {
  const auto writing = [](const Tensor& x) {
    Tensor y = zeros({x.size(0)}, kFloat64);
    const Tensor before = x + y;
    y += 1;
    y[0] = x[1];
    const Tensor kept = y.clone();
    for (int64_t i = 1; i < x.size(0); ++i) y[i] += sin(y[i - 1].clone()) * x[i];
    return y + kept * before;
  };
  const auto compiled = compile(writing);
  for (const int64_t size : {3, 3, 3, 100, 100, 100}) {
    const Tensor x = randn({size}, kFloat64).requires_grad_();
    EXPECT_MATCH(compiled(x), writing(x), 1e-12);
    EXPECT_MATCH(grad(sum(square(compiled(x))), x), grad(sum(square(writing(x))), x), 1e-12);
  }
  const auto through_an_alias = [](const Tensor& x) {
    const Tensor y = x + 1;
    return y.detach() += 1, y;
  };
  EXPECT_ERROR(compile(through_an_alias)(ones({2})), "take it again");
}

TEST(Compile, GradientsReachWhatTheyDoInEagerMode) {
  const auto function = compile([](const Tensor& a, const Tensor& b, const Tensor& /*unused*/) {
    return Tensors{a * a.detach(), sqrt(b - b) + a, unrecorded([&] { return a * b; })};
  });
  const Tensor a = leaf(3.0);
  const Tensor b = leaf(2.0);
  const Tensor c = leaf(1.0);
  const Tensors outputs = function(a, b, c);
  EXPECT_FALSE(outputs[2].requires_grad());
  outputs[0].backward();
  EXPECT_EQ(a.grad().item(), 3);
  EXPECT_FALSE(b.grad().defined() || c.grad().defined());
  EXPECT_MATCH(jvp([&](const Tensor& x) { return stack(function(x, b, c)); }, a, tensor(1.0)).derivative,
               tensor({3, 1, 0}));

  const Tensor x = randn({100}).requires_grad_();
  const Tensor y = compile([](const Tensor& v) { return v * v * v; })(x);
  x.detach().zero_();
  EXPECT_ERROR(sum(y).backward(), "changed in place");
}

TEST(Compile, TrainsAsEagerModeDoesWithTheSameMetrics) {
  const auto step_of = [](nn::Sequential& model, const Tensor& x, const Tensor& y) {
    const Tensor logits = model(x);
    return std::pair(nn::cross_entropy(logits, y, {.ignore_index = 1}), logits);
  };
  const auto history_with = [](const auto& function) {
    manual_seed(0);
    const auto [points, labels] = data::spiral({.arms = 3, .classes = 3, .points = 30});
    nn::Sequential model(nn::Linear(2, 16), nn::BatchNorm(16), nn::ReLU(), nn::Dropout(0.2), nn::Linear(16, 3));
    nn::SGD optimizer(model.parameters(), {.lr = 0.1});
    data::DataLoader loader(data::Dataset(points, labels), {.batch = 90});
    const auto step = [&](const data::Batch& batch) {
      return std::make_from_tuple<nn::StepResult>(function(model, batch.x, batch.y));
    };
    return nn::train(model, optimizer, loader, step, {.epochs = 5}).epochs.back().training;
  };
  const auto [found, expected] = std::pair(history_with(compile(step_of)), history_with(step_of));
  EXPECT_NEAR(found.loss, expected.loss, 1e-5);
  EXPECT_EQ(found.accuracy, expected.accuracy);
}

TEST(Compile, WorksInsideACheckpoint) {
  const auto block = compile([](const Tensor& x) { return dropout(tanh(x) * sum(x), 0.3); });
  const Tensor x = randn({200}).requires_grad_();
  const Tensor expected = (manual_seed(1), grad(sum(block(x)), x));
  for (int round = 0; round < 3; ++round) EXPECT_MATCH((manual_seed(1), grad(sum(checkpoint(block, x)), x)), expected);
}

TEST(Compile, AnAnomalyGuardStillNamesTheOp) {
  const auto root = compile([](const Tensor& x) { return sqrt(x) + 1; });
  const AnomalyGuard guard;
  EXPECT_THAT(error_of([&] { root(tensor(-1.0)); }), ContainsRegex("^sqrt: there is NaN.*compile_test"));
}

TEST(Compile, ItsProgramHasNoCommonOrDeadStepsAndIsFused) {
  const auto function = compile([](const Tensor& x) { return cos(x), sum(exp(x) * exp(x) + 1); });
  const std::string large = function.program(ones({1000}).requires_grad_());
  EXPECT_EQ(count_of(large, "exp("), 1);
  EXPECT_THAT(large, Not(HasSubstr("cos")));
  EXPECT_THAT(large, ContainsRegex(R"(^forward\(%0: float32\[1000\]\).*sum.* fused pass 1.*backward\()"));
  EXPECT_THAT(large, Not(HasSubstr("fused pass 3")));
  EXPECT_EQ(count_of(function.program(ones({3})), "registers"), 4);
}

TEST(Compile, FusedPassesServeEveryLayoutAndAxisOnAnyThreads) {
  const auto function = [](const Tensor& x, const Tensor& row, const Tensor& column, int axis) {
    const Tensor y = where(x > row, tanh(x * row), clamp(x, -0.5, 0.5) / (2 + square(column)));
    return Tensors{axis == 3 ? mean(y) : sum(y * column, axis), y.to(kFloat32) + 1, sum(y, {0, 2}, true), y < 0};
  };
  const auto compiled = compile(function);
  for (const Shape& shape : {Shape(70, 3, 129), Shape(2, 301, 67), Shape(1, 1, 5003), Shape(1201, 65, 1)}) {
    for (int axis = 0; axis < 4; ++axis) {
      const Tensor turned = randn({shape[2], shape[0], shape[1]}, kFloat64).permute({1, 2, 0});
      const Tensors inputs = {(axis % 2 == 0 ? turned : turned.contiguous()).detach().requires_grad_(),
                              randn({shape[2]}, kFloat64).requires_grad_(),
                              randn({shape[1], 1}, kFloat64).requires_grad_()};
      const auto results = [&](const auto& run) {
        Tensors all = run(inputs[0], inputs[1], inputs[2], axis);
        std::ranges::copy(grad(sum(sin(all[0])) + mean(all[1]) + sum(all[2]), inputs), std::back_inserter(all));
        return all;
      };
      const Tensors expected = results(function);
      const Tensors alone = (Threads(1), results(compiled));
      const Tensors shared = (Threads(3), results(compiled));
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_MATCH(alone[i], expected[i], 1e-9) << fmt::format("{} axis {} result {}", shape, axis, i);
        EXPECT_TRUE(identical(alone[i], shared[i]));
      }
    }
  }
  EXPECT_MATCH(compile([](const Tensor& x) { return mean(x * 3e38); })(ones({1000})) / 3e38, tensor(1));
}

TEST(Compile, ALargeOuterProductIsNeverHeldWhole) {
  const auto function = [](const Tensor& a, const Tensor& b) {
    const Tensor table = matmul(a.unsqueeze(1), b.unsqueeze(0));
    return sum(table / sqrt(sum(table * table, 1, true)), 0);
  };
  const auto compiled = compile(function);
  const Tensors inputs = {(rand({700}, kFloat64) + 1).requires_grad_(), randn({801}, kFloat64).requires_grad_()};
  EXPECT_MATCH(cat(grad(sum(sin(compiled(inputs[0], inputs[1]))), inputs)),
               cat(grad(sum(sin(function(inputs[0], inputs[1]))), inputs)), 1e-7);
  const int64_t before = memory_allocated();
  const Tensor result = compiled(inputs[0], inputs[1]);
  EXPECT_LT(memory_allocated() - before, 100'000);
  EXPECT_MATCH(result, function(inputs[0], inputs[1]), 1e-12);
}

TEST(Compile, SumsOverProductsOfSmallFactorsAreFactored) {
  const auto function = [](const Tensor& a, const Tensor& b, const Tensor& weights) {
    const Tensor table = a * b;
    const Tensor rows = table.flatten(1);
    return Tensors{sum(square(table), {1, 2}),
                   mean(table * weights.reshape({-1, 1, 1}), 0),
                   sum(rows * rows, 1, true),
                   matmul(weights, rows),
                   sum(table * a, 1),
                   mean(table),
                   sum(rows * weights.unsqueeze(1), 0),
                   sum(table, {0, 2}),
                   sum(table.flatten(0, 1), 0)};
  };
  const auto compiled = compile(function);
  Tensors inputs = {randn({37, 19, 1}), randn({37, 1, 53}), randn({37})};
  EXPECT_THAT(compiled.program(inputs[0], inputs[1], inputs[2]), Not(HasSubstr("[37, 19, 53]")));
  // The squares of these factors would overflow and vanish.
  for (const double scale : {1.0, 1e25}) {
    const Tensor a = (inputs[0] * scale).requires_grad_();
    const Tensor b = inputs[1] / scale;
    const Tensors found = compiled(a, b, inputs[2]);
    const Tensors expected = function(a.to(kFloat64), b.to(kFloat64), inputs[2].to(kFloat64));
    for (size_t i = 0; i < found.size(); ++i) EXPECT_MATCH(found[i], expected[i], 1e-6) << i;
    EXPECT_MATCH(grad(sum(found[0]) + sum(found[3]), a) * scale, grad(sum(expected[0]) + sum(expected[3]), a) * scale,
                 1e-4);
  }
  // Axes that do not part the factors' own.
  const auto across = [](const Tensor& a, const Tensor& b) { return sum((a * b).reshape({53, -1}), 1); };
  EXPECT_MATCH(compile(across)(inputs[0], inputs[1]), across(inputs[0], inputs[1]), 1e-4);
}

TEST(Compile, TheRegisterMachineGivesEagerModesBits) {
  const auto function = [](const Tensor& x, const Tensor& y) {
    const Tensor z = where(x <= y && x != 0, -x * y - x, x / y + pow(abs(x), y)) - maximum(-y, square(x)) * -tanh(y[0]);
    return cat({z, flip(sqrt(z), {0}) * 1, (z == z).to(x.dtype())});
  };
  const auto compiled = compile(function);
  for (const DType type : {kFloat32, kFloat64}) {
    for (const int64_t size : {1, 2, 3, 5, 16}) {
      Tensor x = randn({size}, type);
      x[size / 2] = size == 3 ? NAN : size == 5 ? INFINITY : 0;
      const Tensor y = randn({size}, type);
      EXPECT_MATCH(compiled(x, y), function(x, y), 0);
    }
  }
}

TEST(Compile, TakesALongChainWithoutRecursion) {
  const auto chain = [](const Tensor& a, int steps) {
    Tensor x = a;
    for (int i = 0; i < steps; ++i) x = x * a + 0.001;
    return sum(x);
  };
  for (const auto& [size, steps] : {std::pair(1, 50000), {100, 3000}}) {
    const Tensor a = full({size}, 0.9, kFloat64).requires_grad_();
    EXPECT_MATCH(grad(compile(chain)(a, steps), a), grad(chain(a, steps), a), 1e-12);
  }
}

}  // namespace
}  // namespace backtape
