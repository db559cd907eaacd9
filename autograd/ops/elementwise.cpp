// The primitives of cpu/formulas.inc, and the ops of unary.h and arithmetic.h that are made of them.

#include <backtape/autograd/cpu/formula_parts.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/raw.h>

#include <cmath>

namespace backtape {

Tensor digamma_derivative(const DonatableInput& x, double p);

namespace {

using namespace detail;
using namespace formula;

/// The table's words for what a gradient reads.
namespace reading {
constexpr Reads _ = 0, x = kFirst, a = kFirst, b = kSecond, y = kResult;  // NOLINT(readability-isolate-declaration)
}

struct UnaryFormula : kinds::Elementwise {
  kernels::Unary kernel;
  Domain domain;
  Tensor (*gradient)(const Tensor& g, const Tensor& read, double p);
};

int64_t cost_of(const UnaryFormula& formula) { return formula.domain == Domain::Exact ? 2 : 12; }

constexpr int64_t kLeastDonated = 256;  // fewer elements would not repay the checks

/// Whether a result may be written over a temporary. Nothing else must see that, or lay claim to its memory.
bool may_overwrite(const Tensor* temporary) {
  if (temporary == nullptr || temporary->numel() < kLeastDonated) return false;
  const TensorImpl& impl = temporary->impl();
  const Storage& storage = *impl.storage.get();
  return !impl.wrapper && !is_transforming() && context.audit == nullptr && context.saved_tensor_hooks == nullptr &&
         is_sole_owner(*temporary) && is_dense(*temporary) &&
         2 * static_cast<size_t>(temporary->nbytes()) > storage.block_bytes && !storage.is_indexed_copy &&
         !storage.original && storage.lifetime.load() == nullptr;
}

bool is_recorded(const Tensor& x) { return is_grad_enabled() && x.requires_grad(); }

/// The temporary is left undefined, so that nothing can take the result for its old values.
Tensor donated(Tensor* temporary, Tensor result) {
  *temporary = Tensor();
  return result;
}

/// A unary op's gradient as one kernel, for programs.
struct UnaryGradient {
  kinds::Fused kind;
  const UnaryFormula& of;
  double p;

  Formula formula(DType type) const { return {{kernels::of(type).unary_gradient[of.kernel], p, cost_of(of)}}; }
  Tensor run(const Tensor& g, const Tensor& read) const { return map(g.dtype(), formula(g.dtype()).map, g, read); }
  void backward(ReverseStep& step) const { differentiate_composition(PrimitiveOf<UnaryGradient, 2>(*this), step); }
  Tensor composed(const Tensor& g, const Tensor& read) const { return of.gradient(g, read, p); }
  auto attributes() const { return std::tie(of.kernel, p); }
};

struct UnaryOp {
  const UnaryFormula& kind;
  double p;
  bool overwrites = false;

  kernels::Map kernel(DType type) const { return {kernels::of(type).unary[kind.kernel], p, cost_of(kind)}; }
  Tensor run(const Tensor& x) const {
    return overwrites ? (map_into(x, kernel(x.dtype()), x), alias(x)) : map(x.dtype(), kernel(x.dtype()), x);
  }
  Tensor partial(size_t /*input*/, const Tensor& g, const Call& call) const {
    const Reads reads = kind.reads[0];
    const Tensor read = reads == kFirst ? call.input(0) : reads == kResult ? call.value(0) : Tensor();
    const UnaryGradient gradient{"unary_gradient", kind, p};
    if (is_final()) return map_over(g, gradient.formula(g.dtype()).map, reads != 0 ? read : g);
    // The register machine is quicker with the formula's own instructions.
    const bool is_whole = reads != 0 && g.numel() > kMostUnrolled && is_final_once_compiled();
    return is_whole ? dispatch(gradient, g, read) : kind.gradient(g, read, p);
  }
  Formula formula(DType type) const {
    using enum kernels::Opcode;
    return {kernel(type), kind.kernel == kernels::Unary::neg      ? Neg
                          : kind.kernel == kernels::Unary::square ? Square
                                                                  : Call};
  }
  auto attributes() const { return std::tie(p); }
};

Tensor unary(const UnaryFormula& formula, const DonatableInput& x, double p = 0) {
  const OpScope scope(formula.name, x.where);
  const DType type = x.dtype();
  if (is_floating(type) && may_overwrite(x.temporary) && (formula.reads[0] != kFirst || !is_recorded(x)))
    return donated(x.temporary, dispatch(UnaryOp{formula, p, true}, x));
  if (is_floating(type) || (type == kInt64 && formula.domain == Domain::Exact)) return dispatch(UnaryOp{formula, p}, x);
  require(type != kBool || formula.kernel != kernels::Unary::neg, "cannot negate a bool tensor; use logical_not");
  return formula.domain == Domain::Exact ? unary(formula, x.to(kInt64), p).to(type) : unary(formula, x.to(kFloat32), p);
}

struct BinaryFormula : kinds::Elementwise {
  kernels::Binary kernel;
  int64_t cycles_per_8;
  Tensor (*gradients[2])(const Tensor& g, const Tensor& a, const Tensor& b, const Tensor& y);
};

struct BinaryOp {
  const BinaryFormula& kind;
  Reads overwritten = 0;

  kernels::Map kernel(DType type) const { return {kernels::of(type).binary[kind.kernel], 0, kind.cycles_per_8}; }
  Tensor run(const Tensor& a, const Tensor& b) const {
    if (overwritten == 0) return map(a.dtype(), kernel(a.dtype()), a, b);
    const Tensor& target = overwritten == kFirst ? a : b;
    return map_into(target, kernel(a.dtype()), a, b), alias(target);
  }
  Tensor partial(size_t input, const Tensor& g, const Call& call) const {
    if (kind.kernel == kernels::Binary::Mul && is_final())  // spares a dispatch
      return map(g.dtype(), kernel(g.dtype()), g, call.input(1 - input));
    const Reads reads = kind.reads[input];
    return kind.gradients[input](g, (reads & kFirst) != 0 ? call.input(0) : Tensor(),
                                 (reads & kSecond) != 0 ? call.input(1) : Tensor(),
                                 (reads & kResult) != 0 ? call.value(0) : Tensor());
  }
  Formula formula(DType type) const { return {kernel(type), kernels::opcode_of(kind.kernel)}; }
  static std::tuple<> attributes() { return {}; }
};

/// The operand, if any, that no rule reads, and whose shape and layout the result would have anyway.
Reads donor_of(const BinaryFormula& formula, const Tensor& a, const Tensor& b, const Operand& first,
               const Operand& second) {
  const Reads read = (is_recorded(a) ? formula.reads[0] : 0) | (is_recorded(b) ? formula.reads[1] : 0);
  const auto serves = [&](Reads place, const Tensor& x, const Operand& operand) {
    return (read & place) == 0 && operand.temporary == &x && may_overwrite(&x) &&
           x.shape() == broadcast_shapes(a.shape(), b.shape());
  };
  if (a.id() == b.id() || a.impl().wrapper || b.impl().wrapper) return 0;
  if (serves(kFirst, a, first)) return kFirst;
  return (a.numel() < b.numel() || a.strides() == b.strides()) && serves(kSecond, b, second) ? kSecond : 0;
}

Tensor binary(const BinaryFormula& formula, const Operand& a, const Operand& b) {
  const OpScope scope(formula.name, a.where);
  DType type = result_type(a, b);
  if (!is_floating(type) && kernels::of(type).binary[formula.kernel] == nullptr) type = kFloat32;
  require(type != kBool || formula.kernel != kernels::Binary::Sub,
          "cannot subtract bool tensors; use logical_xor or logical_not");
  const Promoted first(a, type);
  const Promoted second(b, type);
  const bool is_small = (*first).numel() + (*second).numel() < kLeastDonated;
  const Reads donor = is_small ? 0 : donor_of(formula, *first, *second, a, b);
  if (donor == 0) return dispatch(BinaryOp{formula}, *first, *second);
  return donated((donor == kFirst ? a : b).temporary, dispatch(BinaryOp{formula, donor}, *first, *second));
}

// The limits at a base of 0 are taken before anything is computed, so that higher derivatives are finite too.
Tensor slope_by_base(const Tensor& a, const Tensor& b) { return b * pow(where(b == 0 && a == 0, 1, a), b - 1); }

Tensor slope_by_exponent(const Tensor& a, const Tensor& b) {
  const Tensor safe = where(a == 0 && b >= 0, 1, a);
  return pow(safe, b) * log(safe);
}

/// `part` over a² + b², which is neither formed where it would overflow, nor divided by where it is 0.
Tensor over_squared_length(const Tensor& part, const Tensor& a, const Tensor& b) {
  const Tensor size = abs(a.detach()) + abs(b.detach());
  const Tensor is_origin = size == 0;
  const Tensor scale = size + is_origin;
  return part / scale / (square(a / scale) + square(b / scale) + is_origin) / scale;
}

/// exp(a) / (exp(a) + exp(b)), which equal infinities share evenly too.
Tensor share_of_first(const Tensor& a, const Tensor& b) {
  Tensor share = sigmoid(a - b);
  if (!is_transforming() && all_finite(share)) return share;
  return sigmoid(where(a == b && isinf(a), 0, a - b));
}

/// Its residual says where x was within the bounds, so that x and the result may be changed in place.
struct Clamp {
  static constexpr kinds::Elementwise kind{"clamp", kResiduals};
  std::optional<Scalar> low, high;
  bool is_differentiated;

  std::array<Tensor, 2> run(const Tensor& x) const {
    using kernels::Binary;
    const DType type = x.dtype();
    const kernels::Kernels& table = kernels::of(type);
    const Tensor bound = full({}, low ? *low : high.value_or(0), type);
    Tensor y = low && high ? map(type, {table.clamp}, x, bound, full({}, *high, type))
                           : map(type, {table.binary[low ? Binary::Maximum : Binary::Minimum]}, x, bound);
    Tensor is_inside = is_differentiated ? map(kBool, {table.binary[Binary::Eq]}, x, y) : Tensor();
    return {std::move(y), std::move(is_inside)};
  }
  static Tensor partial(size_t /*input*/, const Tensor& g, const Call& call) { return where(call.value(1), g, 0); }
};

Tensor division_remainder(const BinaryFormula& formula, const Operand& a, const Operand& b) {
  const OpScope scope(formula.name, a.where);
  if (!is_floating(result_type(a, b))) check_all(b != 0, "an integer was divided by 0");
  return binary(formula, a, b);
}

}  // namespace

#define BACKTAPE_DEFINE_Real(name) \
  Tensor name(const DonatableInput& x) { return unary(name##_formula, x); }
#define BACKTAPE_DEFINE_Exact BACKTAPE_DEFINE_Real
#define BACKTAPE_DEFINE_Tunable(name) \
  Tensor name(const DonatableInput& x, double p) { return unary(name##_formula, x, p); }

// NOLINTBEGIN(bugprone-macro-parentheses): `read` is a name
#define BACKTAPE_UNARY(name, domain, read, value, gradient)                                                      \
  constexpr UnaryFormula name##_formula = {                                                                      \
      {#name, reading::read},                                                                                    \
      kernels::Unary::name,                                                                                      \
      Domain::domain,                                                                                            \
      [](const Tensor& g, [[maybe_unused]] const Tensor& read, [[maybe_unused]] double p) { return gradient; }}; \
  BACKTAPE_DEFINE_##domain(name)
// NOLINTEND(bugprone-macro-parentheses)
#define BACKTAPE_GRADIENT(formula)                                                        \
  [](const Tensor& g, [[maybe_unused]] const Tensor& a, [[maybe_unused]] const Tensor& b, \
     [[maybe_unused]] const Tensor& y) { return formula; }
#define BACKTAPE_BINARY(name, kernel, cost, reads_for_a, gradient_a, reads_for_b, gradient_b)                 \
  constexpr BinaryFormula name##_formula = [] {                                                               \
    const auto kind = [] {                                                                                    \
      using namespace reading;                                                                                \
      return kinds::Elementwise(#name, reads_for_a, reads_for_b);                                             \
    }();                                                                                                      \
    return BinaryFormula{                                                                                     \
        kind, kernels::Binary::kernel, cost, {BACKTAPE_GRADIENT(gradient_a), BACKTAPE_GRADIENT(gradient_b)}}; \
  }();
#include <backtape/autograd/cpu/formulas.inc>

Tensor add(const Operand& a, const Operand& b) { return binary(add_formula, a, b); }
Tensor sub(const Operand& a, const Operand& b) { return binary(sub_formula, a, b); }
Tensor mul(const Operand& a, const Operand& b) { return binary(mul_formula, a, b); }
Tensor div(const Operand& a, const Operand& b) { return binary(div_formula, a, b); }
Tensor minimum(const Operand& a, const Operand& b) { return binary(minimum_formula, a, b); }
Tensor maximum(const Operand& a, const Operand& b) { return binary(maximum_formula, a, b); }

Tensor atan2(const Operand& y, const Operand& x) { return binary(atan2_formula, y, x); }
Tensor logaddexp(const Operand& a, const Operand& b) { return binary(logaddexp_formula, a, b); }
Tensor remainder(const Operand& a, const Operand& b) { return division_remainder(remainder_formula, a, b); }
Tensor fmod(const Operand& a, const Operand& b) { return division_remainder(fmod_formula, a, b); }

Tensor polygamma(Integer n, const Input& x) {
  const OpScope scope("polygamma", x.where);
  require(n >= 0 && n <= 170, "the order must be from 0 to 170, and is {}", n);
  return n == 0 ? digamma(x) : digamma_derivative(x, static_cast<double>(n));
}

Tensor pow(const Operand& base, const Operand& exponent) {
  const OpScope scope("pow", base.where);
  if (exponent.tensor == nullptr) {
    const Tensor x = *Promoted(base, result_type(base, exponent));
    const double power = exponent.number.real();
    require(power >= 0 || is_floating(x.dtype()), "an integer tensor has no negative power; convert it with to()");
    if (power == 1) return x.clone();
    if (power == 2) return square(x);
    if (power == 3) return square(x) * x;
    if (power == 4) return square(square(x));
    if (std::abs(power) == 0.5) {
      // The roots keep their results for backward, and a power's may be changed in place.
      const Tensor root = power > 0 ? sqrt(x) : rsqrt(x);
      return is_differentiated(root) ? root.clone() : root;
    }
    if (power == -1) return 1 / x;
  }
  return binary(base.tensor == nullptr && base.number.real() > 0 ? exponential_formula : pow_formula, base, exponent);
}

Tensor clamp(const Input& x, std::optional<Scalar> low, std::optional<Scalar> high) {
  const OpScope scope("clamp", x.where);
  require(low || high, "needs at least one bound");
  require(!low || !high || low->real() <= high->real(), "the lower bound is above the upper, or one is NaN");
  const DType type = std::max(result_type(x, low.value_or(false)), result_type(x, high.value_or(false)));
  if (!is_tracing()) return dispatch(Clamp{low, high, is_differentiated(x)}, *Promoted(x, type));
  // Steps without residuals can be fused.
  Tensor bounded = x.detach().to(type);
  if (low) bounded = maximum(bounded, full({}, *low, type));
  if (high) bounded = minimum(bounded, full({}, *high, type));
  return where(bounded == x, x, bounded);
}

}  // namespace backtape
