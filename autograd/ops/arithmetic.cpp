#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using detail::unchanged;
using kernels::Binary;

/// The two operands as tensors of one type, for the length of an op.
class Pair {
 public:
  Pair(const char* name, const Operand& first, const Operand& second, bool floating = false)
      : scope_(name, first.where),
        type_(floating ? detail::floating_for(detail::result_type(first, second)) : detail::result_type(first, second)),
        first_(first, type_),
        second_(second, type_) {}

  const Tensor& a() const { return *first_; }
  const Tensor& b() const { return *second_; }
  Tensor compute(Binary op, int64_t cycles_per_8 = 2) const {
    return detail::map(type_, {kernels::of(type_).binary[op], 0, cycles_per_8}, a(), b());
  }

 private:
  OpScope scope_;
  DType type_;
  detail::Promoted first_;
  detail::Promoted second_;
};

/// Saves x only if the rule that reads it can run.
Saved save_for(const Tensor& input, const Tensor& x) { return input.requires_grad() ? save(x) : Saved(); }

Tensor extremum(const char* name, Binary op, const Operand& first, const Operand& second) {
  const Pair pair(name, first, second);
  const auto share_of = [op](const Tensor& own, const Tensor& other) {
    return wrt(own, [op, own = save_for(own, own), other = save_for(own, other)](const Tensor& grad) {
      const Tensor loses = op == Binary::Maximum ? *own < *other : *own > *other;
      return where(loses, 0, where(*own == *other, grad / 2, grad));
    });
  };
  return detail::record_builtin(name, pair.compute(op), share_of(pair.a(), pair.b()), share_of(pair.b(), pair.a()));
}

Tensor clamped(const Tensor& x, std::optional<Scalar> low, std::optional<Scalar> high) {
  const NoGradGuard no_grad;
  if (!low || !high) return low ? maximum(x, *low) : minimum(x, high.value_or(0));
  const DType type = std::max(detail::result_type(x, *low), detail::result_type(x, *high));
  return detail::map(type, {kernels::of(type).clamp}, x.to(type), *detail::Promoted(*low, type),
                     *detail::Promoted(*high, type));
}

}  // namespace

Tensor add(const Operand& a, const Operand& b) {
  const Pair pair("add", a, b);
  return detail::record_builtin("add", pair.compute(Binary::Add), wrt(pair.a(), unchanged), wrt(pair.b(), unchanged));
}

Tensor sub(const Operand& a, const Operand& b) {
  const Pair pair("sub", a, b);
  require(pair.a().dtype() != kBool, "cannot subtract bool tensors; use logical_xor or logical_not");
  return detail::record_builtin("sub", pair.compute(Binary::Sub), wrt(pair.a(), unchanged),
                                wrt(pair.b(), [](const Tensor& grad) { return -grad; }));
}

Tensor mul(const Operand& a, const Operand& b) {
  const Pair pair("mul", a, b);
  const auto times = [](const Tensor& own, const Tensor& other) {
    return wrt(own, [other = save_for(own, other)](const Tensor& grad) {
      if (is_grad_enabled()) return grad * *other;
      return detail::map(grad.dtype(), {kernels::of(grad.dtype()).binary[Binary::Mul]}, grad, *other);
    });
  };
  return detail::record_builtin("mul", pair.compute(Binary::Mul), times(pair.a(), pair.b()), times(pair.b(), pair.a()));
}

Tensor div(const Operand& a, const Operand& b) {
  const Pair pair("div", a, b, true);
  return detail::record_builtin(
      "div", pair.compute(Binary::Div, 4),
      wrt(pair.a(), [b = save_for(pair.a(), pair.b())](const Tensor& grad) { return grad / *b; }),
      wrt(pair.b(), [a = save_for(pair.b(), pair.a()), b = save_for(pair.b(), pair.b())](const Tensor& grad) {
        return grad * (*a / *b / -*b);
      }));
}

Tensor pow(const Operand& base, const Operand& exponent) {
  const Pair pair("pow", base, exponent);
  const Tensor& x = pair.a();
  if (exponent.tensor == nullptr) {
    const double power = exponent.number.real();
    require(power >= 0 || is_floating(x.dtype()), "an integer tensor has no negative power; convert it with to()");
    if (power == 1) return x.clone();
    if (power == 2) return square(x);
    if (power == 3) return square(x) * x;
    if (power == 4) return square(square(x));
    if (std::abs(power) == 0.5) {
      // The roots keep their results for backward, and a power's may be changed in place.
      const Tensor root = power > 0 ? sqrt(x) : rsqrt(x);
      return root.requires_grad() ? root.clone() : root;
    }
    if (power == -1) return 1 / x;
  }
  if (base.tensor == nullptr && base.number.real() > 0) {
    Tensor result = pair.compute(Binary::Pow, 100);
    Saved y = save_for(pair.b(), result);
    return detail::record_builtin("pow", std::move(result),
                                  wrt(pair.b(), [y = std::move(y), slope = std::log(base.number.real())](
                                                    const Tensor& grad) { return grad * *y * slope; }));
  }
  // The limits at a base of 0 are taken before anything is computed, so that higher derivatives are finite
  // too.
  return detail::record_builtin(
      "pow", pair.compute(Binary::Pow, 100),
      wrt(x, [x = save(x), y = save(pair.b())](
                 const Tensor& grad) { return grad * *y * pow(where(*y == 0 && *x == 0, 1, *x), *y - 1); }),
      wrt(pair.b(), [x = save(x), y = save(pair.b())](const Tensor& grad) {
        const Tensor safe = where(*x == 0 && *y >= 0, 1, *x);
        return grad * pow(safe, *y) * log(safe);
      }));
}

Tensor neg(const Input& x) {
  const OpScope scope("neg", x.where);
  require(x.dtype() != kBool, "cannot negate a bool tensor; use logical_not");
  if (!is_floating(x.dtype())) return 0 - x;
  return detail::record_builtin("neg", detail::map(x.dtype(), {kernels::of(x.dtype()).scale_to[x.dtype()], -1}, x),
                                wrt(x, [](const Tensor& grad) { return -grad; }));
}

Tensor square(const Input& x) {
  const Pair pair("square", x, x);
  return detail::record_builtin("square", pair.compute(Binary::Mul),
                                wrt(x, [x = save_for(x, x)](const Tensor& grad) { return 2 * grad * *x; }));
}

Tensor minimum(const Operand& a, const Operand& b) { return extremum("minimum", Binary::Minimum, a, b); }
Tensor maximum(const Operand& a, const Operand& b) { return extremum("maximum", Binary::Maximum, a, b); }

Tensor clamp(const Input& x, std::optional<Scalar> low, std::optional<Scalar> high) {
  const OpScope scope("clamp", x.where);
  require(low || high, "needs at least one bound");
  require(!low || !high || low->real() <= high->real(), "the lower bound is above the upper, or one is NaN");
  Tensor result = clamped(x, low, high);
  Saved inside = is_grad_enabled() && x.requires_grad() ? save(x == result) : Saved();
  return detail::record_builtin("clamp", std::move(result), wrt(x, [inside = std::move(inside)](const Tensor& grad) {
                                  return where(*inside, grad, 0);
                                }));
}

}  // namespace backtape
