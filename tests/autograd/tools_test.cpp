#include <backtape/eigen.h>

#include "tests/support/support.h"

namespace backtape {
namespace {

Tensor cubes(const Tensor& x) { return sum(x * x * x); }

TEST(Functional, FirstDerivatives) {
  const Tensor x = tensor({1.0, 2.0});
  const auto [value, gradient] = value_and_grad(cubes, x);
  EXPECT_EQ(value.item(), 9);
  EXPECT_MATCH(gradient, tensor({3, 12}));
  EXPECT_FALSE(value.requires_grad() || gradient.requires_grad() || x.requires_grad());

  const Tensor matrix = tensor({{1.0, 2.0}, {3.0, 4.0}, {5.0, 6.0}});
  const auto apply = [&](const Tensor& input) { return matmul(matrix, input); };
  EXPECT_MATCH(jacobian(apply, x), matrix);
  EXPECT_MATCH(jvp(apply, x, tensor({1.0, -1.0})).derivative, full({3}, -1));
  EXPECT_MATCH(vjp(apply, x, ones({3})).derivative, tensor({9, 12}));
  EXPECT_ERROR(value_and_grad(apply, x), "not one element");
  EXPECT_ERROR(jvp(apply, x, ones({3})), "its vector [3]");
}

TEST(Functional, SecondDerivatives) {
  const Tensor x = tensor({1.0, 2.0});
  EXPECT_MATCH(hessian(cubes, x), tensor({{6, 0}, {0, 12}}));
  EXPECT_MATCH(hvp(cubes, x, tensor({1.0, 10.0})).derivative, tensor({6, 120}));
  const auto blocks = hessian([](const Tensor& a, const Tensor& b) { return sum(a * a) * b; }, {x, tensor(5.0)});
  EXPECT_MATCH(blocks[0][1], 2 * x);
  EXPECT_MATCH(blocks[1][1], tensor(0));
}

TEST(Functional, OneTensorGivenTwiceHasTwoPartialDerivatives) {
  const Tensor x = leaf(3.0);
  const Tensors partials =
      value_and_grad([](const Tensor& a, const Tensor& b) { return a * a * b; }, {x, x}).derivative;
  EXPECT_MATCH(stack(partials), tensor({18, 9}));
}

TEST(Functional, ResultsStayDifferentiableByWhatTheFunctionCaptures) {
  const Tensor w = leaf(2.0);
  value_and_grad([&](const Tensor& x) { return w * w * x; }, tensor(1.0)).derivative.backward();
  EXPECT_EQ(w.grad().item(), 4);
  const auto slope = [](const Tensor& x) { return value_and_grad(cubes, x).derivative; };
  EXPECT_EQ(value_and_grad(slope, tensor(2.0)).derivative.item(), 12);
}

TEST(Gradcheck, NamesTheInputTheWorstElementAndBothValues) {
  const auto wrong = [](const Tensor& a, const Tensor& b) {
    return a +
           record("double", 2 * b.detach(), wrt(b, [](const Tensor& grad) { return grad * tensor({2.0, 2.0, 5.0}); }));
  };
  const GradcheckReport report = gradcheck(wrong, {leaf(1.0), leaf({1.0, 2.0, 3.0})});
  EXPECT_FALSE(report);
  EXPECT_THAT(fmt::format("{}", report), HasSubstr("by element [2] of input 1: analytic 5, numeric 2"));
  EXPECT_FALSE(gradcheck([](const Tensor& x) { return sqrt(x); }, {leaf({-1.0, 1.0})}));
  EXPECT_ERROR(gradcheck(cubes, {ones({2})}), "no input requires");
}

TEST(Gradcheck, FindsARuleThatCannotBeDifferentiatedAgain) {
  const auto once = [](const Tensor& x) {
    const Tensor plain = x.detach();
    return record("square", plain * plain, wrt(x, [plain](const Tensor& grad) { return 2 * plain * grad; }));
  };
  EXPECT_TRUE(gradcheck(once, {leaf({1.0, 2.0})}));
  EXPECT_FALSE(gradgradcheck(once, {leaf({1.0, 2.0})}));
}

TEST(Checkpoint, SavesMemoryAndKeepsGradientsWithRandomDrawsInside) {
  const Tensor w = randn({64, 64}).requires_grad_();
  const Tensor x = randn({100, 64}).requires_grad_();
  const auto block = [&](Tensor h) {
    for (int i = 0; i < 8; ++i) h = tanh(matmul(h, w) / 8) * bernoulli(full_like(h, 0.7));
    return h;
  };
  const auto run = [&](const TensorFunction& function) {
    manual_seed(5);
    const int64_t before = memory_allocated();
    const Tensor loss = sum(square(function({x})));
    const int64_t held = memory_allocated() - before;
    const Tensors gradients = grad(loss, {x, w});
    return std::pair(cat({gradients[0].flatten(), gradients[1].flatten(), rand({1})}), held);
  };
  const auto [plain, plain_bytes] = run(block);
  const auto [lean, lean_bytes] = run([&](const Tensor& h) { return checkpoint(block, h); });
  EXPECT_TRUE(identical(lean, plain));
  EXPECT_LT(lean_bytes, plain_bytes / 5);
}

TEST(Checkpoint, NestsAndHasSecondDerivatives) {
  const auto inner = [](const Tensor& x) { return tanh(x * x); };
  const auto outer = [&](const Tensor& x) {
    return checkpoint([&](const Tensor& y) { return exp(checkpoint(inner, sin(y))) * y; }, x);
  };
  EXPECT_TRUE(gradcheck(outer, {leaf({0.3, 0.8})}));
  EXPECT_TRUE(gradgradcheck(outer, {leaf({0.3, 0.8})}));
}

TEST(Checkpoint, ItsFunctionMayRunBackwardPassesOfItsOwn) {
  const auto force = [](const Tensor& x) { return x * grad(sum(exp(sin(x))), x, {.create_graph = true}); };
  EXPECT_TRUE(gradcheck([&](const Tensor& x) { return checkpoint(force, x); }, {leaf({0.3, 0.8})}));
  const Tensor w = leaf(3.0);
  checkpoint([&](const Tensor& x) { return square(w).backward(), exp(x); }, leaf(1.0)).backward();
  EXPECT_EQ(w.grad().item(), 6);
}

TEST(Checkpoint, RefusesAFunctionThatDoesNotRepeatItself) {
  Generator own(1);
  const Tensor y = checkpoint([&](const Tensor& x) { return x * rand({2}, own); }, leaf({1.0, 2.0}));
  EXPECT_ERROR(sum(y).backward(), "another result");
}

TEST(Anomaly, NamesTheOpAndItsLineForwardAndBackward) {
  const Tensor x = leaf({1.0, 0.0});
  EXPECT_TRUE(any(isinf(log(x))).item<bool>());
  const AnomalyGuard guard;
  EXPECT_THAT(error_of([&] { exp(log(x)); }),
              testing::ContainsRegex(R"(^log: there is -infinity at element \[1\].*tools_test.cpp)"));
  const Tensor root = sqrt(x);
  const std::string line = fmt::format("tools_test.cpp:{}", __LINE__ - 1);
  EXPECT_THAT(error_of([&] { sum(2 * root).backward(); }),
              testing::AllOf(HasSubstr("backward of sqrt"), HasSubstr(line)));
}

TEST(Anomaly, CanAllowInfinity) {
  const AnomalyGuard guard({.allow_infinity = true});
  EXPECT_EQ(log(tensor(0.0)).item(), -INFINITY);
  EXPECT_ERROR(log(tensor(-1.0)), "NaN");
}

TEST(TapeViews, ListOpsInOrderAndEscapeTheirNames) {
  const Tensor x = leaf({1.0, 2.0});
  const Tensor y = sum(record("say \"hi\"", ones({2}), wrt(x * 2, [](const Tensor& grad) { return grad; })));
  EXPECT_THAT(tape_table(y),
              testing::ContainsRegex(R"(0 +leaf.*1 +mul +0 - +float32 \[2\] +[^ ]*tools_test.cpp:.*3 +sum +2 )"));
  EXPECT_THAT(tape_graphviz(y), testing::AllOf(HasSubstr(R"(say \"hi\")"), HasSubstr("2 -> 3;")));
}

TEST(Profiler, CountsCallsTimeAndBytes) {
  const Tensor x = ones({1000}).requires_grad_();
  const Profiler profiler;
  sum(exp(exp(x))).backward();
  std::map<std::string, Profiler::Row> rows;
  for (const Profiler::Row& row : profiler.rows()) rows[row.op + (row.backward ? "'" : "")] = row;
  EXPECT_EQ(rows["exp"].calls, 2);
  EXPECT_EQ(rows["exp"].bytes, 8000);
  EXPECT_EQ(rows["exp'"].calls, 2);
  EXPECT_GT(rows["exp'"].seconds, 0);
  EXPECT_THAT(profiler.table(), testing::ContainsRegex("sum +backward +1 "));
}

TEST(Profiler, SimulatesThreadsAndFindsTheCriticalPath) {
  const Tensor x = randn({300, 300});
  const Tensor expected = matmul(x, x);
  const int threads = get_num_threads();
  {
    const Profiler profiler({.threads = 16});
    EXPECT_EQ(get_num_threads(), 16);
    const Tensor product = matmul(x, x);
    x[0];
    for (const Profiler::Row& row : profiler.rows()) EXPECT_EQ(row.critical_seconds < row.seconds, row.op == "matmul");
    const double critical = profiler.critical_seconds();
    EXPECT_LT(critical, profiler.seconds());
    EXPECT_THAT(profiler.table(), HasSubstr("On 16 simulated threads"));
    EXPECT_TRUE(identical(product, expected));
  }
  EXPECT_EQ(get_num_threads(), threads);
  EXPECT_ERROR(Profiler({.threads = -1}), "cannot simulate");
}

TEST(EigenBridge, MapsEitherStorageOrder) {
  Eigen::MatrixXf by_columns(2, 3);
  by_columns << 1, 2, 3, 4, 5, 6;
  Eigen::Matrix<float, 2, 3, Eigen::RowMajor> by_rows = by_columns;
  const Tensor expected = tensor({{1.0, 2.0, 3.0}, {4.0, 5.0, 6.0}});
  for (const Tensor& x : {wrap_eigen(by_columns), wrap_eigen(by_rows), from_eigen(by_columns.array() + 0)}) {
    EXPECT_TRUE(identical(x, expected));
    EXPECT_TRUE(as_eigen<float>(x) == by_columns);
  }
  auto row = by_columns.row(1);
  wrap_eigen(row).fill_(9);
  EXPECT_EQ(by_columns(1, 2), 9);
  as_mutable_eigen<float>(expected[{Slice(), 1}]).setZero();
  EXPECT_MATCH(expected, tensor({{1, 0, 3}, {4, 0, 6}}));
  EXPECT_TRUE(identical(from_eigen(Eigen::Vector2i(1, 2)), tensor({1, 2})));
  const auto outliving = as_eigen<float>(2 * expected);
  zeros({2, 3});
  EXPECT_EQ(outliving.sum(), 28);
  EXPECT_ERROR(as_eigen<double>(expected), "float32 [2, 3]");
}

}  // namespace
}  // namespace backtape
