#include <backtape/autograd/cpu/table.h>

#include "tests/support/support.h"

namespace backtape {
namespace {

TEST(Tensor, LiteralsGiveFloat32AndInt64) {
  EXPECT_EQ(tensor({1.0, 2.0}).dtype(), kFloat32);
  EXPECT_EQ(tensor({1, 2}).dtype(), kInt64);
  EXPECT_EQ(tensor({true, false}).dtype(), kBool);
  EXPECT_EQ(tensor({{1, 2, 3}, {4, 5, 6}}).shape(), Shape(2, 3));
  EXPECT_EQ(tensor({1.5}).shape(), Shape(1));
  EXPECT_EQ(tensor(1.5).dim(), 0);
  EXPECT_EQ(tensor(0.1, kFloat64).item(), 0.1);
  EXPECT_ERROR(tensor({{1, 2}, {3}}), "tensor");
}

TEST(Tensor, Factories) {
  EXPECT_MATCH(arange(1, 7, 2), tensor({1, 3, 5}));
  EXPECT_MATCH(arange(1.0, 0.0, -0.25), tensor({1.0, 0.75, 0.5, 0.25}));
  EXPECT_MATCH(linspace(0, 1, 3), tensor({0.0, 0.5, 1.0}));
  EXPECT_MATCH(eye(2), tensor({{1, 0}, {0, 1}}));
  EXPECT_MATCH(full_like(zeros({2}), 7), tensor({7, 7}));
  EXPECT_ERROR(zeros({2, -1}), "negative");
  EXPECT_ERROR(zeros({1L << 40, 1L << 40}), "too many");
  EXPECT_ERROR(zeros({1L << 50}), "out of memory");
  EXPECT_ERROR(full({1}, 256, kUInt8), "does not fit");
}

TEST(Tensor, Prints) {
  EXPECT_EQ(fmt::format("{}", tensor({{1, 20}, {3, 4}})), "tensor([[ 1, 20],\n        [ 3,  4]])");
  EXPECT_THAT(fmt::format("{}", leaf({0.5, 1.0})), HasSubstr("requires_grad"));
  EXPECT_THAT(fmt::format("{}", zeros({100, 100})), HasSubstr("..."));
  EXPECT_THAT(fmt::format("{}", Tensor()), HasSubstr("undefined"));
}

TEST(Tensor, AnUndefinedOneIsAnError) {
  EXPECT_ERROR(Tensor() + 1, "undefined");
  EXPECT_ERROR(leaf({1.0}).grad().item(), "no backward pass");
}

TEST(Tensor, PromotesAsPyTorchDoes) {
  EXPECT_EQ((ones({2}) + ones({2}, kFloat64)).dtype(), kFloat64);
  EXPECT_EQ((ones({2}) + ones({}, kFloat64)).dtype(), kFloat32);
  EXPECT_EQ((ones({2}, kInt64) + ones({}, kFloat64)).dtype(), kFloat64);
  EXPECT_EQ((ones({2}, kUInt8) + 1).dtype(), kUInt8);
  EXPECT_EQ((ones({2}, kUInt8) * 0.5).dtype(), kFloat32);
  EXPECT_EQ((ones({2}, kBool) + 1).dtype(), kInt64);
  EXPECT_EQ((ones({2}, kInt64) / 2).dtype(), kFloat32);
  EXPECT_EQ(sum(ones({300}, kUInt8)).item(), 300);
}

TEST(Tensor, SharesACallersBuffer) {
  std::vector<float> buffer = {1, 2, 3, 4, 5, 6};
  Tensor wrapped = from_blob(std::span(buffer), {2, 3});
  wrapped *= 2;
  EXPECT_EQ(buffer[5], 12);
  EXPECT_THAT(wrapped.mT().to_vector<int64_t>(), testing::ElementsAre(2, 8, 4, 10, 6, 12));
  EXPECT_EQ(wrapped.span<float>().data(), buffer.data());
  EXPECT_TRUE(identical(tensor(buffer), wrapped.flatten()));
  EXPECT_ERROR(from_blob(std::span(buffer), {4, 2}), "6 elements");
  EXPECT_ERROR(from_blob(std::span(buffer), {2, 3}, {4, 1}), "from_blob");
  EXPECT_ERROR(wrapped.span<double>(), "float32");
  const Tensor turned = wrapped.mT();
  EXPECT_ERROR(turned.span<float>(), "contiguous");
}

// NOLINTBEGIN(readability-implicit-bool-conversion): it counts the calls that compile
template <class T>
constexpr int kAxisUses = requires(Tensor x, T a) { max(x, a); } + requires(Tensor x, T a) { topk(x, 1, a); } +
                          requires(Tensor x, T a) { sort(x, a); } + requires(Tensor x, T a) { argmax(x, a); } +
                          requires(Tensor x, T a) { sum(x, a); } + requires(Tensor x, T a) { softmax(x, a); } +
                          requires(Tensor x, T a) { cat({x, x}, a); } + requires(Tensor x, T a) { x.flatten(a); } +
                          requires(Tensor x, T a) { squeeze(x, a); } + requires(Tensor x, T a) { gather(x, a, x); } +
                          requires(Tensor x, T a) { x.size(a); } + requires(Tensor x, T a) { x.shape()[a]; };
// NOLINTEND(readability-implicit-bool-conversion)
static_assert(kAxisUses<size_t> == 12 && kAxisUses<double> == 0 && kAxisUses<bool> == 0);

template <class T>
constexpr bool kKeepsDims = requires(Tensor x, T keepdim) { sum(x, 0, keepdim); };
static_assert(kKeepsDims<bool> && !kKeepsDims<int>);

template <class T>
constexpr bool kGivesASpan = requires { std::declval<T>().template span<float>(); } ||
                             requires { std::declval<T>().template mutable_span<float>(); };
static_assert(kGivesASpan<const Tensor&> && !kGivesASpan<Tensor>);

TEST(Tensor, AShapeCountsFromEitherEndAndOutlivesATemporary) {
  const Shape& shape = zeros({2, 3, 4}).shape();
  zeros({9, 9, 9});
  EXPECT_EQ(Shape(shape[-1], shape[-3]), Shape(4, 2));
  EXPECT_EQ(shape.without(-1).with(-1, 5).inserted(-1, 6).part(-2, 3), Shape(5, 6));
  EXPECT_ERROR(shape[3], "axis 3 is out of range");
  EXPECT_ERROR(shape[-4], "axis -4 is out of range");
}

TEST(Random, FollowsSplitMix64WithEveryStandardLibrary) {
  Generator generator;
  generator.set_state(1234567);
  EXPECT_EQ(generator(), 6457827717110365317U);
  EXPECT_EQ(generator(), 3203168211198807973U);
}

TEST(Random, ASavedStateRepeatsTheDraws) {
  manual_seed(3);
  const std::uint64_t state = default_generator().state();
  const Tensor first = randn({5, 3});
  EXPECT_FALSE(equal(first, randn({5, 3})));
  default_generator().set_state(state);
  EXPECT_TRUE(identical(first, randn({5, 3})));
}

TEST(Random, HasTheRightDistributions) {
  manual_seed(0);
  const Shape many = {100001};
  EXPECT_NEAR(mean(rand(many)).item(), 0.5, 0.005);
  EXPECT_LT(amax(rand(many)).item(), 1);
  EXPECT_NEAR(mean(uniform(2, 4, many)).item(), 3, 0.01);
  for (const DType type : {kFloat32, kFloat64}) {
    const Tensor x = normal(1, 2, many, type);
    EXPECT_NEAR(mean(x).item(), 1, 0.03);
    EXPECT_NEAR(backtape::std(x).item(), 2, 0.03);
    EXPECT_NEAR(mean(pow((x - 1) / 2, 4)).item(), 3, 0.15);
  }
  EXPECT_NEAR(mean(bernoulli(full(many, 0.2))).item(), 0.2, 0.005);
  EXPECT_MATCH(mean(one_hot(randint(0, 4, many)), 0), full({4}, 0.25), 0.01);
  EXPECT_MATCH(mean(one_hot(multinomial(tensor({1.0, 0.0, 3.0}), 100000, true)), 0), tensor({0.25, 0.0, 0.75}), 0.01);
  EXPECT_MATCH(sort(multinomial(tensor({1.0, 0.0, 3.0}), 2)).values, tensor({0, 2}));
  EXPECT_MATCH(sort(randperm(50)).values, arange(50));
  EXPECT_EQ(randn_like(zeros({2, 3}, kFloat64)).dtype(), kFloat64);
  EXPECT_ERROR(multinomial(tensor({1.0, -1.0}), 1), "multinomial");
  EXPECT_ERROR(bernoulli(tensor({1.5})), "bernoulli");
}

#ifdef __x86_64__
TEST(Kernels, UseTheWidestVectorsThatTheProcessorHas) {
  if (!__builtin_cpu_supports("avx2")) GTEST_SKIP() << "this processor has no AVX2";
  EXPECT_THAT(kernels::table().instruction_set,
              testing::StartsWith(__builtin_cpu_supports("avx512vl") ? "AVX-512" : "AVX2"));
}
#endif

}  // namespace
}  // namespace backtape
