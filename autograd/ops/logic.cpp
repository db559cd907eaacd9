#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/reducer.h>

#include <cmath>

namespace backtape {
namespace {

using namespace detail;
using kernels::Binary;

struct Predicate {
  kinds::Constant kind;
  Binary kernel;

  Tensor run(const Tensor& a, const Tensor& b) const {
    return map(kBool, {kernels::of(a.dtype()).binary[kernel]}, a, b);
  }
  static Values batch(const BatchStep& step) { return batch_by_broadcasting(step); }
  Formula formula(DType type) const { return {{kernels::of(type).binary[kernel]}, kernels::opcode_of(kernel)}; }
  auto attributes() const { return std::tie(kernel); }
};

struct Where {
  static constexpr kinds::Elementwise kind{"where", kFirst};

  static Tensor run(const Tensor& condition, const Tensor& a, const Tensor& b) {
    return map(a.dtype(), {kernels::of(a.dtype()).where}, condition, a, b);
  }
  static Tensor partial(size_t input, const Tensor& g, const Call& call) {
    return input == 1 ? where(call.input(0), g, 0) : where(call.input(0), 0, g);
  }
  static Formula formula(DType type) { return {{kernels::of(type).where}, kernels::Opcode::Where}; }
};

struct Check {
  static constexpr kinds::Effect kind{"check"};
  const char* message;

  Tensor run(const Tensor& condition) const {
    require(all(condition).item<bool>(), "{}", message);
    return condition;
  }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
  auto attributes() const { return std::tuple(reinterpret_cast<std::uintptr_t>(message)); }
};

Tensor compare(const char* name, Binary op, const Operand& a, const Operand& b, bool swapped = false) {
  const OpScope scope(name, a.where);
  const NoGradGuard no_grad;
  DType type = result_type(a, b);
  const auto beyond_a_byte = [](const Operand& x) {
    return x.tensor != nullptr ? x.tensor->dtype() == kInt64 : x.number.real() < 0 || x.number.real() > 255;
  };
  if (type == kUInt8 && (beyond_a_byte(a) || beyond_a_byte(b))) type = kInt64;
  return dispatch(Predicate{name, op}, *Promoted(swapped ? b : a, type), *Promoted(swapped ? a : b, type));
}

Tensor combine(const char* name, Binary op, const Input& a, const Tensor& b) {
  const OpScope scope(name, a.where);
  return dispatch(Predicate{name, op}, a.to(kBool), b.to(kBool));
}

/// Whether `holds(a, b)` is true everywhere.
bool holds_everywhere(const Tensor& a, const Tensor& b, const auto& holds) {
  const Shape shape = broadcast_shapes(a.shape(), b.shape());
  require_readable(a), require_readable(b);
  const Unrecorded unrecorded;
  const Tensor first = compact(a);
  const Tensor second = compact(b);
  const Shape distinct = broadcast_shapes(first.shape(), second.shape());
  return shape.numel() == 0 ||
         reduce_terms(kernels::Reduction::Min, Shape::filled(shape.size(), 1), {first.expand(distinct), second},
                      [&](const Piece& piece) { return holds(piece[0], piece[1]); })
             .template item<bool>();
}

}  // namespace

Tensor eq(const Operand& a, const Operand& b) { return compare("eq", Binary::Eq, a, b); }
Tensor ne(const Operand& a, const Operand& b) { return compare("ne", Binary::Ne, a, b); }
Tensor lt(const Operand& a, const Operand& b) { return compare("lt", Binary::Lt, a, b); }
Tensor le(const Operand& a, const Operand& b) { return compare("le", Binary::Le, a, b); }
Tensor gt(const Operand& a, const Operand& b) { return compare("gt", Binary::Lt, a, b, true); }
Tensor ge(const Operand& a, const Operand& b) { return compare("ge", Binary::Le, a, b, true); }

Tensor logical_and(const Input& a, const Tensor& b) { return combine("logical_and", Binary::Minimum, a, b); }
Tensor logical_or(const Input& a, const Tensor& b) { return combine("logical_or", Binary::Maximum, a, b); }
Tensor logical_xor(const Input& a, const Tensor& b) { return combine("logical_xor", Binary::Ne, a, b); }
Tensor logical_not(const Input& x) { return compare("logical_not", Binary::Eq, x, false); }

Tensor isnan(const Input& x) { return compare("isnan", Binary::Ne, x, x); }

Tensor isinf(const Input& x) {
  const OpScope scope("isinf", x.where);
  return abs(x.detach()) == INFINITY;
}

Tensor isfinite(const Input& x) {
  const OpScope scope("isfinite", x.where);
  return abs(x.detach()) < INFINITY;
}

bool all_finite(const Input& x) {
  const OpScope scope("all_finite", x.where);
  if (!is_floating(x.dtype())) return true;
  require_readable(x);
  const Unrecorded unrecorded;
  // The plain sum mostly settles it in one pass.
  return std::isfinite(x.numel() == 1 ? x.item() : sum(x).item()) ||
         holds_everywhere(x, x, [](const Tensor& piece, const Tensor& /*same*/) { return isfinite(piece); });
}

void check_all(const Input& condition, const char* message) {
  const OpScope scope("check_all", condition.where);
  dispatch(Check{message}, condition);
}

Tensor where(const Input& condition, const Operand& a, const Operand& b) {
  const OpScope scope("where", condition.where);
  require(condition.dtype() == kBool, "the condition must be bool, and is {} {}", condition.dtype(), condition.shape());
  const DType type = result_type(a, b);
  return dispatch(Where{}, condition, *Promoted(a, type), *Promoted(b, type));
}

Tensor masked_fill(const Input& x, const Tensor& mask, Scalar value) {
  const OpScope scope("masked_fill", x.where);
  return where(mask.expand(x.shape()), full({}, value, x.dtype()), x);
}

bool equal(const Input& a, const Tensor& b) {
  const OpScope scope("equal", a.where);
  return a.shape() == b.shape() && holds_everywhere(a, b, [](const Tensor& x, const Tensor& y) { return x == y; });
}

bool allclose(const Input& a, const Tensor& b, double rtol, double atol) {
  const OpScope scope("allclose", a.where);
  return holds_everywhere(a, b, [&](const Tensor& found, const Tensor& expected) {
    const Tensor x = found.to(kFloat64);
    const Tensor y = expected.to(kFloat64);
    return x == y || (isfinite(y) && abs(x - y) <= atol + rtol * abs(y));
  });
}

}  // namespace backtape
