#pragma once

// Compound assignment, to a variable or to a view such as `x[0]`. A change in place is either recorded
// or refused: it never gives a wrong gradient.

#include <backtape/autograd/tensor.h>

namespace backtape {

Tensor& operator+=(Tensor& target, const Operand& value);
Tensor& operator-=(Tensor& target, const Operand& value);
Tensor& operator*=(Tensor& target, const Operand& value);
Tensor& operator/=(Tensor& target, const Operand& value);

void operator+=(Tensor&& view, const Operand& value);
void operator-=(Tensor&& view, const Operand& value);
void operator*=(Tensor&& view, const Operand& value);
void operator/=(Tensor&& view, const Operand& value);

}  // namespace backtape
