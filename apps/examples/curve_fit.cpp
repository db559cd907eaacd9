// Fits a damped wave, a·exp(−k t)·sin(w t), to noisy measurements, with tensors and gradients alone.

#include <backtape/autograd.h>

namespace bt = backtape;

bt::Tensor wave(const bt::Tensor& p, const bt::Tensor& t) { return p[0] * bt::exp(-p[1] * t) * bt::sin(p[2] * t); }

int main() {
  bt::manual_seed(0);
  const bt::Tensor truth = bt::tensor({2.0, 0.5, 3.0});
  const bt::Tensor t = bt::linspace(0, 4, 200);
  const bt::Tensor measured = wave(truth, t) + 0.05 * bt::randn_like(t);

  bt::Tensor p = bt::tensor({1.0, 1.0, 2.5}).requires_grad_();
  for (int step = 0; step <= 600; ++step) {
    const bt::Tensor loss = bt::mean(bt::square(wave(p, t) - measured));
    const bt::Tensor slope = bt::grad(loss, p);
    const bt::NoGradGuard no_grad;
    p -= 0.2 * slope;
    if (step % 100 == 0) fmt::print("step {:3}  loss {:.5f}\n", step, loss.item());
  }
  fmt::print("found {}\ntruth {}\n", p.detach(), truth);
  return bt::allclose(p, truth, 0.05) ? 0 : 1;
}
