#include "tests/support/support.h"

namespace backtape {
namespace {

/// Applies a function to each element in a plain loop.
Tensor looped(const Tensor& x, double (*function)(double)) {
  std::vector<double> values = x.to_vector<double>();
  for (double& value : values) value = function(value);
  return tensor(values).reshape(x.shape());
}

Tensor own_cos(const Tensor& x);
Tensor own_sin(const Tensor& x) {
  return record("sin", looped(x, ::sin), wrt(x, [x = save(x)](const Tensor& grad) { return grad * own_cos(*x); }));
}
Tensor own_cos(const Tensor& x) {
  return record("cos", looped(x, ::cos), wrt(x, [x = save(x)](const Tensor& grad) { return -grad * own_sin(*x); }));
}

/// Each is the sine, with a rule that is right once.
const std::vector<Tensor (*)(const Tensor&)> kOnceDifferentiable = {
    [](const Tensor& x) {
      return record("sin", sin(x.detach()), wrt(x, [x = save(x)](const Tensor& g) { return g * looped(*x, ::cos); }));
    },
    [](const Tensor& x) {
      return record("sin", sin(x.detach()), wrt(x, [slope = cos(x.detach())](const Tensor& g) { return g * slope; }));
    },
    [](const Tensor& x) {
      return record("sin", sin(x), wrt(x, [slope = save(cos(x).detach())](const Tensor& g) { return g * *slope; }));
    },
    [](const Tensor& x) {
      return record("sin", looped(x, ::sin), wrt(x, [slope = looped(x, ::cos)](const Tensor& g) { return g * slope; }));
    },
    [](const Tensor& x) {
      return record("sin", sin(x.detach()), wrt(x, [x = save(x)](const Tensor& g) { return g * cos(x->detach()); }));
    },
    [](const Tensor& x) {
      return record("sin", sin(x.detach()), wrt(x, [x = save(x)](const Tensor& g) { return g * ::cos(x->item()); }));
    },
    [](const Tensor& x) {
      return record("sin", sin(x.detach()), wrt(x, [x = save(x)](const Tensor& g) {
                      const NoGradGuard no_grad;
                      return g * cos(*x);
                    }));
    },
    [](const Tensor& x) {
      return record("sin", sin(x.detach()), wrt(x, [x = save(x)](const Tensor& g) { return g.item() * cos(*x); }));
    }};

TensorFunction forward_slope(const TensorFunction& f) {
  return [f](const Tensor& x) { return sum(jvp(f, x, ones_like(x)).derivative); };
}
TensorFunction reverse_slope(const TensorFunction& f) {
  return [f](const Tensor& x) { return sum(value_and_grad([&](const Tensor& y) { return sum(f(y)); }, x).derivative); };
}

/// Each gives the sum of a function's second derivatives, with forward mode in it.
using Nesting = Tensor (*)(const TensorFunction& f, const Tensor& x);
constexpr Nesting kNestings[] = {
    [](const TensorFunction& f, const Tensor& x) { return forward_slope(forward_slope(f))(x); },
    [](const TensorFunction& f, const Tensor& x) { return forward_slope(reverse_slope(f))(x); },
    [](const TensorFunction& f, const Tensor& x) { return reverse_slope(forward_slope(f))(x); },
    [](const TensorFunction& f, const Tensor& x) {
      const NoGradGuard no_grad;
      return forward_slope(forward_slope(f))(x);
    },
    [](const TensorFunction& f, const Tensor& x) {
      const NoGradGuard no_grad;
      return forward_slope(reverse_slope(f))(x);
    }};

TEST(UsersOps, ARuleThatLeavesTheTapeGivesTheRightDerivativeOrThrows) {
  const Tensor x = tensor({1.0}, kFloat64);
  for (size_t i = 0; const auto op : kOnceDifferentiable) {
    SCOPED_TRACE(i++);
    EXPECT_MATCH(jacobian(op, x), cos(x).unsqueeze(0));
    const auto squared = [&](const Tensor& t) { return square(op(t)); };
    EXPECT_ERROR(hessian(squared, x), "sin cannot be differentiated again");
    if (i < 8) {
      EXPECT_ERROR(hessian(op, x), "sin cannot be differentiated again");
    }
    for (const TensorFunction& f : {TensorFunction(op), TensorFunction(squared)}) {
      for (const Nesting& second : kNestings) EXPECT_ERROR(second(f, x), "sin cannot be differentiated again");
    }
    // A rule that keeps the upstream gradient on the tape is enough for a first derivative.
    if (i < 7) {
      EXPECT_MATCH(jvp(op, x, ones_like(x)).derivative, cos(x));
      EXPECT_MATCH(jvp(op, leaf({1.0}), ones_like(x)).derivative, cos(x));
    } else {
      EXPECT_ERROR(jvp(op, x, ones_like(x)), "sin cannot be differentiated again");
    }
  }
}

TEST(UsersOps, RulesOnTheTapeHaveHigherDerivatives) {
  const Tensor constant = tensor({2.0, 3.0}, kFloat64);
  const std::vector<TensorFunction> ops = {
      own_sin,
      [](const Tensor& x) { return record("twice", 2 * x.detach(), wrt(x, [](const Tensor& g) { return 2 * g; })); },
      [](const Tensor& x) {
        return record("step", floor(x.detach()), wrt(x, [](const Tensor& g) { return zeros_like(g); }));
      },
      [&](const Tensor& x) {
        return record("scale", constant * x.detach(), wrt(x, [constant](const Tensor& g) { return g * constant; }));
      },
      [&](const Tensor& x) {
        return record("product", looped(x * constant, [](double y) { return y; }),
                      wrt(x, [other = save(constant)](const Tensor& g) { return g * *other; }),
                      wrt(constant, [x = save(x)](const Tensor& g) { return g * *x; }));
      },
      [](const Tensor& x) {
        return record("relu", relu(x.detach()), wrt(x, [x = save(x)](const Tensor& g) { return where(*x > 0, g, 0); }));
      },
      [](const Tensor& x) {
        const Tensor y = exp(x.detach());
        return record("exp", y,
                      wrt(x, [y = save(y)](const Tensor& g) { return g * clamp(*y, 0) * norm(*y) / norm(*y); }));
      },
      [](const Tensor& x) { return checkpoint(own_sin, x); },
      [](const Tensor& x) {
        return record("sin", sin(x.detach()), wrt(x, [x](const Tensor& g) { return g * cos(x); }));
      },
      custom_op(
          "exp", [](const Tensor& x) { return looped(x, ::exp); },
          [](const Tensor& g, const Tensor& /*x*/, const Tensor& y) { return g * y; })};
  for (size_t i = 0; i < ops.size(); ++i) {
    const auto cubed = [&](const Tensor& x) { return pow(ops[i]({x}) + x, 3); };
    const GradcheckReport report = gradgradcheck(cubed, {leaf({0.3, -0.8})});
    EXPECT_TRUE(report) << i << ": " << to_string(report);
    const Tensor x = tensor({0.3, -0.8}, kFloat64);
    for (const Nesting& second : kNestings)
      EXPECT_MATCH(second(cubed, x), reverse_slope(reverse_slope(cubed))(x), 1e-10) << i;
  }
}

TEST(UsersOps, ResultsMayBeIntegersRepeatsOrPartsOfOneBuffer) {
  const auto op = [](const Tensor& x) {
    const Tensor both = stack({exp(x.detach()), exp(2 * x.detach())});
    Tensors results = {argmax(x), both[0], both[1], both[0], x.detach()};
    const Tensor* const inputs[] = {&x};
    record_many("several", results, inputs, [once = save(both[0]), twice = save(both[1])](BackwardStep& step) {
      step.give(0, (step.grad(1) + step.grad(3)) * *once + 2 * step.grad(2) * *twice + step.grad(4));
    });
    EXPECT_FALSE(results[0].requires_grad());
    results[4] *= 3;
    return results[1] * results[2] + square(results[3]) + results[4];
  };
  for (const auto& check : {gradcheck, gradgradcheck}) EXPECT_TRUE(check(op, {leaf({0.3, -0.8})}, {}));
  const Tensor x = tensor({0.3, -0.8}, kFloat64);
  for (const Nesting& second : kNestings) EXPECT_MATCH(second(op, x), reverse_slope(reverse_slope(op))(x), 1e-10);
}

TEST(UsersOps, ACustomOpReadsRawMemoryUnderAnyTransform) {
  const auto raw = [](const Tensor& a, const Tensor& b) { return tensor(std::hypot(a.item(), b.item()), kFloat64); };
  const TensorFunction hypot = custom_op("hypot", raw, [](const Tensor& g, const Tensors& in, const Tensor& length) {
    return Tensors{g * in[0] / length, g * in[1] / length};
  });
  const Tensors inputs = {leaf(3.0), leaf(4.0)};
  for (const auto& check : {gradcheck, gradgradcheck}) EXPECT_TRUE(check(hypot, inputs, {}));
  EXPECT_NEAR(jvp(hypot, inputs, {tensor(1.0), tensor(2.0)}).derivative.item(), 2.2, 1e-12);
  const auto gradients = [&](const Tensors& in) { return grad(hypot(in[0], in[1]), in); };
  EXPECT_MATCH(stack(vmap(gradients)(Tensors{leaf({3.0, 4.0}), leaf({4.0, 3.0})})), tensor({{0.6, 0.8}, {0.8, 0.6}}));
  EXPECT_THAT(error_of([&] { hypot(ones({2}), ones({2})); }), testing::ContainsRegex("^hypot: item.*custom_op_test"));
  const auto too_few =
      custom_op("hypot", raw, [](const Tensor& g, const Tensors& /*in*/, const Tensor& /*y*/) { return Tensors{g}; });
  EXPECT_ERROR(too_few(inputs).backward(), "2 inputs got 1 gradients");
}

TEST(UsersOps, NeitherAResultNorARuleChangesAnotherTensor) {
  const Tensor x = leaf({4.0, 5.0});
  for (const bool recording : {true, false}) {
    const GradModeGuard mode(recording);
    Tensor y = record("identity", x.detach()[Slice(0, 2)], wrt(x, [](const Tensor& grad) { return grad; }));
    y[0] = 9;
    EXPECT_MATCH(x, tensor({4, 5}));
    if (recording) {
      EXPECT_MATCH(grad(sum(y), x), tensor({0, 1}));
    }
  }
  const Tensor upstream = ones({2});
  const Tensor tripled = record("triple", 3 * x.detach(), wrt(x, [](Tensor grad) { return grad *= 3; }));
  (tripled + x).backward(upstream);
  EXPECT_MATCH(x.grad(), full({2}, 4));
  EXPECT_MATCH(upstream, ones({2}));
}

}  // namespace
}  // namespace backtape
