#include <backtape/autograd/kernels/formula_parts.h>
#include <backtape/autograd/ops/arithmetic.h>
#include <backtape/autograd/ops/logic.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/unary.h>
#include <backtape/autograd/tape.h>

namespace backtape {
namespace {

using namespace formula;

enum class Kept : std::uint8_t { x, y, _ };

struct UnaryOp {
  const char* name;
  kernels::Unary kernel;
  Domain domain;
  Kept kept;
  Tensor (*gradient)(const Tensor& g, const Tensor& kept, double p);

  int64_t cycles_per_8() const { return domain == Domain::Exact ? 2 : 12; }
};

Tensor apply(const UnaryOp& op, const Input& x, double p = 0) {
  const OpScope scope(op.name, x.where);
  const DType type = x.dtype();
  if (!is_floating(type) && op.domain != Domain::Exact) return apply(op, x.to(kFloat32), p);
  if (type < kInt64) return apply(op, x.to(kInt64), p).to(type);

  Tensor y = detail::map(type, {kernels::of(type).unary[op.kernel], p, op.cycles_per_8()}, x);
  Saved kept =
      x.requires_grad() && op.kept != Kept::_ ? save(op.kept == Kept::x ? static_cast<const Tensor&>(x) : y) : Saved();
  return detail::record_builtin(
      op.name, std::move(y), wrt(x, [&op, p, kept = std::move(kept)](const Tensor& g) {
        if (is_grad_enabled()) return op.gradient(g, *kept, p);
        const kernels::Map fused{kernels::of(g.dtype()).unary_gradient[op.kernel], p, op.cycles_per_8()};
        return op.kept == Kept::_ ? detail::map_over(g, fused, g) : detail::map_over(g, fused, *kept);
      }));
}

}  // namespace

#define BACKTAPE_DEFINE_Real(name, op) \
  Tensor name(const Input& x) { return apply(op, x); }
#define BACKTAPE_DEFINE_Exact BACKTAPE_DEFINE_Real
#define BACKTAPE_DEFINE_Tunable(name, op) \
  Tensor name(const Input& x, double p) { return apply(op, x, p); }

// NOLINTBEGIN(bugprone-macro-parentheses): `kept` is a name
#define BACKTAPE_UNARY(name, domain, kept, value, gradient)                                                      \
  constexpr UnaryOp name##_op = {                                                                                \
      #name, kernels::Unary::name, Domain::domain, Kept::kept,                                                   \
      [](const Tensor& g, [[maybe_unused]] const Tensor& kept, [[maybe_unused]] double p) { return gradient; }}; \
  BACKTAPE_DEFINE_##domain(name, name##_op)
// NOLINTEND(bugprone-macro-parentheses)
#include <backtape/autograd/kernels/formulas.inc>

}  // namespace backtape
