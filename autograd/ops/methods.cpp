#include <backtape/autograd/linalg.h>
#include <backtape/autograd/ops.h>

namespace backtape {

#define BACKTAPE_OR(value)
#define BACKTAPE_AFTER_A_COMMA(...) __VA_OPT__(, ) __VA_ARGS__
#define BACKTAPE_METHOD(Result, name, parameters, names)                          \
  Result Tensor::name(BACKTAPE_BEFORE_A_COMMA parameters Location caller) const { \
    return backtape::name({*this, caller} BACKTAPE_AFTER_A_COMMA names);          \
  }
#include <backtape/autograd/ops/methods.inc>

Tensor Tensor::mT(Location caller) const { return transpose(-2, -1, caller); }

Tensor Tensor::t(Location caller) const {
  const OpScope scope("t", caller);
  require(dim() <= 2, "takes a matrix, not {}; use mT or permute", shape());
  return dim() == 2 ? mT() : *this;
}

Tensor Tensor::where(const Tensor& condition, const Operand& other) const {
  return backtape::where({condition, other.where}, *this, other);
}
Tensor Tensor::polygamma(Integer n, Location caller) const { return backtape::polygamma(n, {*this, caller}); }
Tensor Tensor::inverse(Location caller) const { return linalg::inv({*this, caller}); }
Tensor Tensor::det(Location caller) const { return linalg::det({*this, caller}); }
Tensor Tensor::cholesky(Location caller) const { return linalg::cholesky({*this, caller}); }
Tensor Tensor::matrix_exp(Location caller) const { return linalg::matrix_exp({*this, caller}); }

}  // namespace backtape
