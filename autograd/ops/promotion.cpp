#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/promotion.h>

#include <algorithm>

namespace backtape::detail {
namespace {

int rank_of(const Operand& x) { return x.tensor == nullptr ? 0 : 1 + static_cast<int>(x.tensor->dim() > 0); }
DType type_of(const Operand& x) { return x.tensor == nullptr ? x.number.dtype() : x.tensor->dtype(); }
int kind_of(DType type) { return is_floating(type) ? 2 : static_cast<int>(type != kBool); }

}  // namespace

DType mixed_result_type(const Operand& a, const Operand& b) {
  const DType first = type_of(a);
  const DType second = type_of(b);
  if (first == second) return first;
  if (rank_of(a) == rank_of(b) || kind_of(first) != kind_of(second)) return std::max(first, second);
  return rank_of(a) > rank_of(b) ? first : second;
}

void Promoted::convert(const Operand& operand, DType type) {
  converted_ = operand.tensor != nullptr ? operand.tensor->to(type) : full({}, operand.number, type);
  tensor_ = &converted_;
}

}  // namespace backtape::detail
