// Seeded random programs under random nestings of the transforms, against loops and plain reverse mode.

#include "tests/support/steps.h"
#include "tests/support/support.h"

namespace backtape {
namespace {

/// Finite differences would not suit these.
constexpr RandomStep kOtherSteps[] = {
    [](const Tensor& a, const Tensor& b) { return where(a > b, flip(a, {0}), cumsum(b, 1) / 4); },
    [](const Tensor& a, const Tensor& b) { return layer_norm(a, {a.size(1)}, b[0], b[1], 0.1); },
    [](const Tensor& a, const Tensor& b) {
      return gather(a, 1, sort(b + arange(b.size(1)) / 64, 1).indices) * cos(b[{1, 2}]);
    },
    [](const Tensor& a, const Tensor& b) { return pad(a, {1, -1}, 0.5) + gelu(b) * norm(a + 3) / 30; },
    [](const Tensor& a, const Tensor& b) { return scaled_dot_product_attention(a, b, a, {.is_causal = true}); },
    [](const Tensor& a, const Tensor& b) { return a * sum(b.detach()) / 20 + unrecorded([&] { return cos(a); }); },
    [](const Tensor& a, const Tensor& b) {
      Tensor copy = ones_like(a);
      copy[0] = a[1];
      copy[{Slice(), 0}] *= cos(b[{Slice(), 2}]);
      return copy += b;
    }};

Tensor program(const Tensor& x, std::uint64_t seed) {
  Generator generator(seed);
  Tensors values = {x, rand(x.shape(), kFloat64, generator)};
  for (int step = 0; step < 4; ++step) {
    const Tensor other = values[generator.below(std::ssize(values))];
    const auto steps = step % 2 == 0 ? std::span<const RandomStep>(kSmoothSteps) : kOtherSteps;
    values.push_back(steps[generator.below(std::ssize(steps))](values[values.size() - 1 - generator.below(2)], other));
  }
  return values.back() + sin(x);
}

enum Kind : std::uint8_t { Vmap, Compile, Jvp, Vjp, Jacobian, Count };

/// The program within the transforms that are the digits of `nesting`, the outermost last. Each keeps the shape.
Tensor nested(const Tensor& x, std::uint64_t seed, int nesting, bool is_reference) {
  if (nesting == 1) return program(x, seed);
  const auto inner = [&](const Tensor& a) { return nested(a, seed, nesting / Count, is_reference); };
  switch (nesting % Count) {
    case Vmap: {
      const Tensor batch = stack({x, cos(x), x * 0.5}, 1);
      if (!is_reference)
        return mean(vmap(inner, {.in_dims = 1, .chunk_size = static_cast<int64_t>(seed % 3)})(batch), 0);
      Tensors results;
      for (const Tensor& example : unbind(batch, 1)) results.push_back(inner(example));
      return mean(stack(results), 0);
    }
    case Compile: {
      static const auto compiled = compile(nested);
      if (!is_reference) compiled(x * 0.9, seed, nesting / Count, false);
      return is_reference ? inner(x) : compiled(x, seed, nesting / Count, false);
    }
    case Vjp: return vjp(inner, x, cos(x)).derivative;
    default: {
      const auto along = [&](const Tensor& t) { return inner(x + t * cos(x)); };
      const Tensor zero = zeros({}, kFloat64);
      if (is_reference)
        return value_and_grad([&](const Tensor& u) { return vjp(along, zero, u).derivative; }, zeros_like(x))
            .derivative;
      if (nesting % Count == Jvp) return jvp(inner, x, cos(x)).derivative;
      return seed % 2 == 0 ? jacfwd(along, zero) : jacobian(along, zero);
    }
  }
}

TEST(Transforms, RandomProgramsAgreeUnderRandomNestings) {
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    Generator generator(seed, 1);
    int nesting = 1;
    for (int64_t depth = 1 + generator.below(3); depth > 0; --depth)
      nesting = nesting * Count + static_cast<int>(generator.below(Count));
    SCOPED_TRACE(fmt::format("seed {}, nesting {}", seed, nesting));
    // One shape is for the register machine, and the other for fused passes.
    const Tensor x = randn(seed % 3 == 0 ? Shape(7, 11) : Shape(2, 3), kFloat64, generator).requires_grad_();
    const Tensor found = nested(x, seed, nesting, false);
    const Tensor expected = nested(x, seed, nesting, true);
    EXPECT_MATCH(found, expected, 1e-9);
    EXPECT_MATCH(grad(sum(sin(found)), x), grad(sum(sin(expected)), x), 1e-8);
  }
}

}  // namespace
}  // namespace backtape
