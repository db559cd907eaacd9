#pragma once

// PyTorch's type promotion.

#include <backtape/autograd/tensor.h>

namespace backtape::detail {

/// The type of an op on both. Tensors with axes outrank those without, which outrank numbers; a lower
/// rank counts only if it is of a higher kind (bool, integer, float).
DType mixed_result_type(const Operand& a, const Operand& b);
inline DType result_type(const Operand& a, const Operand& b) {
  const bool are_alike = a.tensor != nullptr && b.tensor != nullptr && a.tensor->dtype() == b.tensor->dtype();
  return are_alike ? a.tensor->dtype() : mixed_result_type(a, b);
}

/// An operand as a tensor of the given type. It converts, and records that, only if it must.
class Promoted {
 public:
  Promoted(const Operand& operand, DType type) : tensor_(operand.tensor) {
    if (tensor_ == nullptr || tensor_->dtype() != type) convert(operand, type);
  }
  Promoted(const Promoted&) = delete;
  Promoted& operator=(const Promoted&) = delete;

  const Tensor& operator*() const { return *tensor_; }

 private:
  void convert(const Operand& operand, DType type);

  Tensor converted_;
  const Tensor* tensor_;
};

inline DType floating_for(DType type) { return is_floating(type) ? type : kFloat32; }

}  // namespace backtape::detail
