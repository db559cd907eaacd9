// Users' own ops under vmap and compile.

#include "tests/support/support.h"

namespace backtape {
namespace {

Tensor raw_map(const Tensor& x, double (*function)(double)) {
  std::vector<double> values = x.to_vector<double>();
  for (double& value : values) value = function(value);
  return tensor(values).to(x.dtype()).reshape(x.shape());
}

Tensor recorded_exp(const Tensor& x) {
  const Tensor y = unrecorded([&] { return exp(x); });
  return record("own_exp", y, wrt(x, [y = save(y)](const Tensor& g) { return g * *y; }));
}

Tensor recorded_product(const Tensor& x) {
  static const Tensor weight = leaf(2.0, kFloat64);
  const Tensor y = exp(x) / 2;
  return record("own_mul", y.detach() * weight.detach(), wrt(y, [w = save(weight)](const Tensor& g) { return g * *w; }),
                wrt(weight, [y = save(y)](const Tensor& g) { return g * *y; }));
}

Tensor raw_exp(const Tensor& x) {
  return custom_op(
      "raw_exp", [](const Tensor& a) { return raw_map(a, std::exp); },
      [](const Tensor& g, const Tensor&, const Tensor& y) { return g * y; })(x);
}

Tensor wholly_raw_exp(const Tensor& x) {
  return custom_op(
      "wholly_raw_exp", [](const Tensor& a) { return raw_map(a, std::exp); },
      [](const Tensor& g, const Tensor& a, const Tensor&) { return g * raw_map(a, std::exp); })(x);
}

Tensor with_raw_rule(const Tensor& x) {
  return record("raw_rule", exp(x.detach()),
                wrt(x, [x = save(x)](const Tensor& g) { return g * raw_map(*x, std::exp); }));
}

/// Ways to apply an element-wise function to a matrix.
template <Tensor (*kFunction)(const Tensor&)>
std::vector<TensorFunction> transformed() {
  return {vmap(kFunction), vmap(vmap(kFunction)), compile(kFunction), vmap(compile(kFunction)),
          compile(vmap(kFunction))};
}

Tensor slope_of(const TensorFunction& function, const Tensor& x, bool create_graph = true) {
  return grad(sum(function(x)), x, {.create_graph = create_graph});
}

TEST(OwnOps, ARuleInOpsHasEveryDerivativeUnderEveryTransform) {
  const Tensor x = randn({2, 3}, kFloat64).requires_grad_();
  for (const auto& ways : {transformed<recorded_exp>(), transformed<recorded_product>(), transformed<raw_exp>()}) {
    for (const TensorFunction& function : ways) {
      EXPECT_MATCH(function(x), exp(x), 1e-12);
      EXPECT_MATCH(slope_of(function, x, false), exp(x), 1e-12);
      EXPECT_MATCH(grad(sum(grad(sum(slope_of(function, x)), x, {.create_graph = true})), x), exp(x), 1e-12);
      EXPECT_MATCH(jvp(function, x.detach(), ones_like(x)).derivative, exp(x), 1e-12);
    }
  }
  EXPECT_MATCH(vmap([](const Tensor& row) { return slope_of(recorded_exp, row); })(x), exp(x), 1e-12);
  EXPECT_MATCH(compile([](const Tensor& all) { return slope_of(raw_exp, all); })(x), exp(x), 1e-12);
}

TEST(OwnOps, ABackwardFunctionOnRawMemoryGivesGradientsAlone) {
  const Tensor x = randn({2, 3}, kFloat64).requires_grad_();
  for (const TensorFunction& function : transformed<wholly_raw_exp>()) {
    EXPECT_MATCH(slope_of(function, x, false), exp(x), 1e-12);
    EXPECT_ERROR(grad(sum(square(slope_of(function, x))), x), "cannot be differentiated again");
  }
}

TEST(OwnOps, ARecordedRuleThatReadsValuesThrowsOnlyInBackward) {
  const Tensor x = randn({2, 3}, kFloat64).requires_grad_();
  for (const TensorFunction& function : transformed<with_raw_rule>()) {
    EXPECT_MATCH(function(x), exp(x), 1e-12);
    EXPECT_ERROR(slope_of(function, x, false), "cannot be read");
  }
}

TEST(OwnOps, ACompiledResultKeepsItsShape) {
  const auto positives = compile([](const Tensor& x) {
    return custom_op(
               "positives", [](const Tensor& a) { return a[a > 0]; },
               [](const Tensor&, const Tensor&, const Tensor&) { return Tensor(); })(x) +
           1;
  });
  EXPECT_MATCH(positives(tensor({1.0, -1.0})), tensor({2}));
  EXPECT_ERROR(positives(tensor({1.0, 1.0})), "something else");
  positives(tensor({-1.0, 1.0}));
  EXPECT_ERROR(positives(tensor({1.0, 1.0})), "must not depend on values");
}

TEST(Jacobians, AllThreeAgreeAndCanBeDifferentiated) {
  const Tensor weight = randn({2, 3}, kFloat64).requires_grad_();
  const auto function = [&](const Tensor& a, const Tensor& b) { return tanh(matmul(a, weight)) * sum(b * b); };
  for (const int64_t rows : {1, 9, 40}) {
    const Tensors inputs = {randn({rows, 2}, kFloat64), randn({2}, kFloat64)};
    const Tensors expected = jacrev(function, inputs);
    EXPECT_MATCH(expected[1], tanh(matmul(inputs[0], weight)).unsqueeze(2) * 2 * inputs[1], 1e-12);
    const Tensor by_weight = grad(sum(square(expected[0])), weight);
    for (const Tensors& found : {jacfwd(function, inputs), jacobian(function, inputs)}) {
      for (const size_t i : {0, 1}) EXPECT_MATCH(found[i], expected[i], 1e-12);
      EXPECT_MATCH(grad(sum(square(found[0])), weight), by_weight, 1e-10);
    }
  }
  const auto spread = [](const Tensor& x) { return sin(x * arange(1.0, 8.0)); };
  const auto slopes = [&](const Tensor& x) { return jacobian(spread, x); };
  EXPECT_MATCH(jacobian(slopes, tensor(2.0)), -square(arange(1.0, 8.0)) * spread(tensor(2.0)));
  EXPECT_EQ(jacfwd(spread, zeros({0, 1})).shape(), Shape(0, 7, 0, 1));
  EXPECT_MATCH(jacobian([](const Tensor& x) { return (x > 0).expand({5}); }, tensor(1.0)), zeros({5}));
}

TEST(Jacobians, TheFunctionMayBranchDrawAndKeepState) {
  for (const auto derivative : {+[](const TensorFunction& f, const Tensor& x) { return jacobian(f, x); },
                                +[](const TensorFunction& f, const Tensor& x) { return jacfwd(f, x); },
                                +[](const TensorFunction& f, const Tensor& x) { return jacrev(f, x); }}) {
    const auto kinked = [](const Tensor& x) { return (x.item() > 0 ? x * x : -x) * ones({5}); };
    EXPECT_MATCH(derivative(kinked, tensor(3.0)), full({5}, 6));
    EXPECT_MATCH(derivative(kinked, tensor(-3.0)), full({5}, -1));
    const Tensor mask = (manual_seed(2), dropout(ones({40}), 0.3));
    EXPECT_MATCH((manual_seed(2), derivative([](const Tensor& x) { return dropout(x * sum(x), 0.3); }, ones({40}))),
                 mask.unsqueeze(1) * (40 * eye(40) + 1));
    nn::BatchNorm norm(2);
    derivative([&](const Tensor& x) { return norm(x); }, randn({20, 2}));
    EXPECT_EQ(norm.num_batches_tracked.item(), 1);
  }
  EXPECT_MATCH(hessian([](const Tensor& x) { return x.item() > 0 ? pow(x, 3) : x; }, tensor(2.0)), tensor(12));
}

TEST(Jacobians, HooksAndRulesThatReadValuesSeeOneRowAtATime) {
  const Tensor x = tensor(0.5, kFloat64);
  EXPECT_MATCH(jacobian([](const Tensor& a) { return with_raw_rule(a * ones({5}, kFloat64)); }, x), exp(x).expand({5}));
  const auto clipped = [](const Tensor& a) {
    const Tensor y = a + 0;
    y.register_hook([](const Tensor& g) { return g.item() > 2 ? full_like(g, 2) : g; });
    return y * arange(5);
  };
  EXPECT_MATCH(jacobian(clipped, x), tensor({0, 1, 2, 2, 2}));
  const auto twice_by_hand = [](const Tensor& a) {
    return record("outer", exp(a.detach()), wrt(a, [a = save(a)](const Tensor& g) {
                    return record("inner", g.detach() * exp(a->detach()), wrt(*a, [a, g = g.item()](const Tensor& h) {
                                    return tensor(h.item() * g * std::exp(a->item()), kFloat64);
                                  }));
                  }));
  };
  EXPECT_MATCH(hessian(twice_by_hand, x), exp(x));
  EXPECT_MATCH(hvp(twice_by_hand, x, x).derivative, x * exp(x));
}

}  // namespace
}  // namespace backtape
