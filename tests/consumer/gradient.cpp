// Uses Eigen itself, built for the compiler's default processor, beside backtape's kernels.

#include <backtape/autograd.h>
#include <backtape/eigen.h>

#if defined(__AVX__) || defined(Eigen)
#error "backtape leaked its flags"
#endif

int main() {
  const Eigen::MatrixXf values = Eigen::MatrixXf::Random(37, 5);
  const backtape::Tensor x = backtape::from_eigen(values).requires_grad_();
  sum(exp(x)).backward();
  return backtape::as_eigen<float>(x.grad()).isApprox(values.array().exp().matrix()) ? 0 : 1;
}
