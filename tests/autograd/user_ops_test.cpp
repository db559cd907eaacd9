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
    // A rule that keeps the upstream gradient on the tape is enough for a first derivative.
    if (i < 7) {
      EXPECT_MATCH(jvp(op, x, ones_like(x)).derivative, cos(x));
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
      [](const Tensor& x) { return checkpoint(own_sin, x); }};
  for (size_t i = 0; i < ops.size(); ++i) {
    const auto cubed = [&](const Tensor& x) { return pow(ops[i]({x}) + x, 3); };
    const GradcheckReport report = gradgradcheck(cubed, {leaf({0.3, -0.8})});
    EXPECT_TRUE(report) << i << ": " << to_string(report);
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
