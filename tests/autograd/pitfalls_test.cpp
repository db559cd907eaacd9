// Faults that other frameworks have had, each with its right value.

#include "tests/support/support.h"

namespace backtape {
namespace {

Tensor slope(const TensorFunction& function, const Literal& at) {
  return vjp([&](const Tensor& x) { return sum(function({x})); }, tensor(at, kFloat32), tensor(1.0)).derivative;
}

TEST(Pitfalls, GradientsOfReusedBroadcastAndRepeatedValuesAddUp) {
  EXPECT_EQ(slope(
                [](const Tensor& x) {
                  const Tensor h = 2 * x;
                  return h + h;
                },
                1)
                .item(),
            4);
  const Tensor column = ones({4, 1}).requires_grad_();
  const Tensor row = ones({1, 4}).requires_grad_();
  sum(column * row).backward();
  EXPECT_MATCH(column.grad(), full({4, 1}, 4));
  EXPECT_MATCH(row.grad(), full({1, 4}, 4));
  EXPECT_MATCH(slope([](const Tensor& x) { return x[tensor({0, 0})] * tensor({0.2, 0.3}); }, {1}), tensor({0.5}));
}

TEST(Pitfalls, AConstantInputShiftsNoOtherGradient) {
  EXPECT_EQ(slope([](const Tensor& x) { return cat({ones({1}), x}) * tensor({10, 20}); }, {1}).item(), 20);
}

TEST(Pitfalls, BackwardTakesAGradientThatIsNotContiguous) {
  const Tensor x = ones({7, 7}).requires_grad_();
  mean(mean(x, 0), 0).backward(tensor(3.0));
  EXPECT_MATCH(x.grad(), full({7, 7}, 3.0 / 49));
}

TEST(Pitfalls, AFusedOpKeepsTheGraph) {
  EXPECT_MATCH(slope([](const Tensor& x) { return square(softmax(x, 0)); }, {1, 2, 4}),
               slope([](const Tensor& x) { return square(exp(x) / sum(exp(x))); }, {1, 2, 4}));
}

TEST(Pitfalls, TiesKinksAndPowersAtZero) {
  EXPECT_MATCH(slope([](const Tensor& x) { return amax(x); }, {1, 1}), tensor({0.5, 0.5}));
  EXPECT_EQ(slope([](const Tensor& x) { return maximum(x, 1); }, 1).item(), 0.5);
  EXPECT_EQ(slope([](const Tensor& x) { return relu(x) + abs(x) + norm(x); }, 0).item(), 0);
  EXPECT_MATCH(slope([](const Tensor& y) { return pow(tensor({0.0, 2.0}), y); }, {1, 1}), tensor({0.0, 1.3863}), 1e-4);
  EXPECT_EQ(slope([](const Tensor& x) { return pow(x, 0); }, 0).item(), 0);
  EXPECT_EQ(slope([](const Tensor& x) { return pow(x, 2) + pow(x, tensor(2.0)); }, -3).item(), -12);
}

TEST(Pitfalls, NanIsNeverSwallowed) {
  for (const int64_t count : {2, 9, 70}) {
    for (const int64_t at : {int64_t{0}, count - 1}) {
      const Tensor x = ones({count});
      x[at] = NAN;
      for (const Tensor& y : {relu(x), amax(x), amin(x), max(x, 0).values, maximum(x, 5), minimum(0, x), clamp(x, 0, 2),
                              tanh(x), sigmoid(x), softmax(x, 0), log_softmax(x, 0), logsumexp(x), elu(x), softplus(x),
                              gelu(x), topk(x, 1).values, nn::cross_entropy(x, tensor(1))}) {
        EXPECT_TRUE(any(isnan(y)).item<bool>()) << count << " " << y;
      }
    }
  }
}

TEST(Pitfalls, ExtremeLogits) {
  EXPECT_NEAR(nn::cross_entropy(tensor({1e8, 1e8}), tensor(0)).item(), 0.693147, 1e-6);
  for (const Tensor& target : {tensor(1), tensor({0.0, 1.0})}) {
    const Tensor logits = leaf({-INFINITY, 0.0});
    const Tensor loss = nn::cross_entropy(logits, target);
    loss.backward();
    EXPECT_EQ(loss.item(), 0);
    EXPECT_MATCH(logits.grad(), zeros({2}));
  }
  EXPECT_EQ(slope([](const Tensor& x) { return sigmoid(x); }, -200).item(), 0);
  EXPECT_EQ(softplus(tensor(100.0)).item(), 100);
  EXPECT_EQ(nn::binary_cross_entropy_with_logits(tensor(100.0), tensor(0.0)).item(), 100);
  EXPECT_EQ(logsumexp(tensor({-INFINITY, -INFINITY})).item(), -INFINITY);
}

TEST(Pitfalls, AConfidentRowKeepsItsTinyGradient) {
  const Tensor gradient = slope([](const Tensor& x) { return nn::cross_entropy(x, tensor(0)); }, {20, 0});
  EXPECT_MATCH(gradient * std::exp(20), tensor({-1, 1}));
}

TEST(Pitfalls, ElementaryFunctionsFollowTheCLibraryOverTheirWholeRange) {
  using Pair = std::pair<Tensor (*)(const DonatableInput&), double (*)(double)>;
  for (const DType type : {kFloat32, kFloat64}) {
    const Tensor sizes =
        cat({tensor({0.0, 1e-310, 1e-40, 0.999, 1.0, 87.5, 88.7, 103.0, 709.0, 740.0, 1e300, INFINITY, NAN}, kFloat64),
             pow(10, linspace(-30, 30, 400, kFloat64)), linspace(0, 12, 200, kFloat64)});
    const Tensor x = cat({sizes, -sizes}).to(type);
    for (const auto& [ours, exact] :
         {Pair(exp, ::exp), Pair(expm1, ::expm1), Pair(log, ::log), Pair(log1p, ::log1p), Pair(sqrt, ::sqrt),
          Pair(sin, ::sin), Pair(cos, ::cos), Pair(tanh, ::tanh), Pair(erf, ::erf)}) {
      std::vector<double> values = x.to_vector<double>();
      for (double& value : values) value = exact(value);
      const Tensor expected = tensor(values).to(type);
      const Tensor scale = where(isfinite(expected) && expected != 0, abs(expected), 1);
      EXPECT_MATCH(ours(x) / scale, expected / scale, type == kFloat32 ? 2e-6 : 1e-14) << "at 1 it is " << exact(1);
    }
  }
}

TEST(Pitfalls, LongFloat32SumsDoNotStall) {
  const Tensor many = ones({20000000, 2});
  EXPECT_MATCH(mean(many, 0), ones({2}));
  EXPECT_EQ(sum(many).item(), 4e7);
  EXPECT_EQ(cumsum(many[{Slice(), 0}], 0)[-1].item(), 2e7);
  EXPECT_MATCH(var(tensor({40000.0, 40001.0, 40002.0, 40003.0})), tensor(5.0 / 3));
}

TEST(Pitfalls, AProductOverNothingIsZero) {
  const Tensor a = zeros({4, 0}).requires_grad_();
  const Tensor product = matmul(a, zeros({0, 4}));
  EXPECT_MATCH(product, zeros({4, 4}));
  sum(product).backward();
  EXPECT_EQ(a.grad().shape(), a.shape());
}

TEST(Pitfalls, ALabelOutOfRangeIsNamed) {
  EXPECT_ERROR(nn::cross_entropy(zeros({1, 10}), tensor({10})), "label 10 is out of range");
  EXPECT_ERROR(nn::cross_entropy(zeros({1, 10}), tensor({-1}), {.label_smoothing = 0.1}), "label -1 is out of range");
}

TEST(Pitfalls, EmptyBracesMeanEveryAxis) { EXPECT_EQ(sum(ones({2, 3}), {}).dim(), 0); }

TEST(InPlace, ReadsBeforeItWrites) {
  Tensor x = tensor({{0.0, 1.0}, {2.0, 3.0}});
  x += x.mT();
  EXPECT_MATCH(x, tensor({{0, 3}, {3, 6}}));
  const Tensor line = arange(5);
  line[Slice(1)] = line[Slice(0, 4)];
  EXPECT_MATCH(line, tensor({0, 0, 1, 2, 3}));
}

TEST(InPlace, RefusesWhatItCannotDoRightly) {
  Tensor w = leaf({1.0, 2.0});
  EXPECT_ERROR(w += 1, "NoGradGuard");
  EXPECT_ERROR(w[0] = 1, "NoGradGuard");
  EXPECT_ERROR(ones({1}).expand({3}).fill_(2), "share one place");
  Tensor x = ones({2});
  EXPECT_ERROR(w[w > 0] = 5, "NoGradGuard");
  Tensor whole = arange(2);
  EXPECT_ERROR(whole *= 0.5, "cannot hold");
  const Tensor stale = x[0];
  x *= w;
  EXPECT_ERROR(stale * 2, "take the view again");
}

TEST(InPlace, AChangeToPickedRowsIsRefusedUnlessTheyHaveAName) {
  const Tensor x = ones({3, 2});
  const Tensor rows = tensor({0, 2});
  EXPECT_ERROR(x[rows].zero_(), "would be lost");
  EXPECT_ERROR(x[x > 0].fill_(2), "would be lost");
  EXPECT_ERROR(x[rows][0].copy_(2), "would be lost");
  EXPECT_ERROR(x[rows][0] = 2, "would be lost");
  const Tensor picked = x[rows];
  picked[0].fill_(5);
  EXPECT_MATCH(picked, tensor({{5, 5}, {1, 1}}));
}

TEST(InPlace, AResultThatBackwardDoesNotNeedMayChange) {
  const Tensor x = leaf({0.25, 4.0});
  const auto shifted = [&](Tensor y) { return grad(sum(y += 1), x); };
  EXPECT_MATCH(shifted(clamp(x, 1)), tensor({0, 1}));
  EXPECT_MATCH(shifted(pow(x, 0.5)), tensor({1.0, 0.25}));
  EXPECT_MATCH(shifted(norm(x, 1)), ones({2}));
  for (const auto step : {floor, ceil, sign}) EXPECT_MATCH(shifted(step(x)), zeros({2}));
}

TEST(InPlace, RandomReadsAndWritesOfPartsHaveRightDerivatives) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const auto program = [seed](const Tensor& x) {
      Generator generator(seed);
      // Large enough that the parts wait for each other, and in either memory order.
      const Tensor whole = (seed % 2 == 0 ? ones({40, 30}, kFloat64) : ones({30, 40}, kFloat64).mT()) * x[0];
      Tensor total = x * 1;
      for (int step = 0; step < 6; ++step) {
        const int64_t i = generator.below(3);
        const int64_t j = generator.below(3);
        switch (generator.below(7)) {
          case 5:
            total = total * cos(whole.mT().unsqueeze(1)[{Slice(i, i + 4, 2), 0, j}] + whole.flatten()[31 * i]);
            break;
          case 6:
            total = total + sum(sin(whole.reshape({4, 6, 50}).permute({2, 0, 1})[{Slice(25, 35), i, j}] + 0));
            break;
          case 0: total = total * sin(whole[i][Slice(j, j + 4, 2)] + 0); break;
          case 1: total = total + square(whole[Slice(1)][{Slice(i, i + 2), j}] + 0); break;
          case 2: total = total + sum(sin(whole[tensor({i, j})][{Slice(), 1}])); break;
          case 3: whole[{i, Slice(j, j + 2)}] = total; break;
          default: whole.mT()[{j, Slice(i, i + 2)}] += cos(total);
        }
      }
      return total * mean(square(whole));
    };
    for (const auto& check : {gradcheck, gradgradcheck}) {
      const GradcheckReport report = check(program, {leaf({0.7, -0.4})}, {});
      EXPECT_TRUE(report) << "seed " << seed << ": " << to_string(report);
    }
  }
}

TEST(InPlace, RandomChangesThroughViewsGiveTheRightGradientOrAnError) {
  int differentiated = 0;
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    const auto program = [seed](const Tensor& x) {
      Generator generator(seed);
      Tensors values = {x * 2, ones({2, 2}, kFloat64)};
      for (int step = 0; step < 5; ++step) {
        Tensor a = values[generator.below(std::ssize(values))];
        const Tensor b = values[generator.below(std::ssize(values))];
        switch (generator.below(6)) {
          case 0: values.push_back(a.mT()); break;
          case 1: values.push_back(sin(a) * b); break;
          case 2: a += b; break;
          case 3: a *= b; break;
          case 4: a[0] = b[1]; break;
          default: a[{Slice(), 1}] -= x[0];
        }
      }
      return values[0] + values[generator.below(std::ssize(values))];
    };
    try {
      const GradcheckReport report = gradcheck(program, {leaf({{0.3, -0.2}, {0.5, 0.1}})});
      EXPECT_TRUE(report) << "seed " << seed << ": " << to_string(report);
      ++differentiated;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("changed in place"));
    }
  }
  EXPECT_GT(differentiated, 100);
}

}  // namespace
}  // namespace backtape
