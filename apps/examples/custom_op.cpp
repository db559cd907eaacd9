// An op of your own, put on the tape with `record`, and checked numerically.

#include <backtape/autograd.h>

#include <cmath>

namespace bt = backtape;

/// Any code may compute the value. A rule in Tensor ops on saved values gives higher derivatives too.
bt::Tensor arctan(const bt::Input& x) {
  const bt::OpScope scope("arctan", x.where);  // errors and the profiler name the op and its caller
  std::vector<double> values = x.to_vector<double>();
  for (double& value : values) value = std::atan(value);
  return bt::record("arctan", bt::tensor(values).reshape(x.shape()).to(x.dtype()),
                    bt::wrt(x, [x = bt::save(x)](const bt::Tensor& grad) { return grad / (1 + bt::square(*x)); }));
}

int main() {
  const bt::Tensor x = bt::tensor({-1.0, 0.5, 2.0}).requires_grad_();
  const bt::Tensor y = bt::sum(arctan(x));
  fmt::print("{}", bt::tape_table(y));
  y.backward();
  fmt::print("gradient {}\n", x.grad());

  const bt::GradcheckReport first = bt::gradcheck(arctan, {x});
  const bt::GradcheckReport second = bt::gradgradcheck(arctan, {x});
  fmt::print("{}\n{}\n", first, second);
  return first && second ? 0 : 1;
}
