#include <backtape/autograd/linalg.h>
#include <backtape/autograd/ops.h>
#include <backtape/nn/init.h>

#include <cmath>
#include <numbers>

namespace backtape::nn::init {
namespace {

/// The weights that meet in one output (axis 0) or leave one input (axis 1).
double fan(const Tensor& weight, int64_t axis) {
  require(weight.dim() >= 2, "init: a weight has at least two axes, and this has the shape {}", weight.shape());
  return static_cast<double>(std::max<int64_t>(weight.shape().without(axis).numel(), 1));
}

double xavier_deviation(const Tensor& weight, double gain) {
  return gain * std::sqrt(2 / (fan(weight, 0) + fan(weight, 1)));
}
double kaiming_deviation(const Tensor& weight, double slope) {
  return std::sqrt(2 / (1 + slope * slope) / fan(weight, 0));
}

void uniform_with_deviation(const Tensor& tensor, double deviation) {
  uniform_(tensor, -std::numbers::sqrt3 * deviation, std::numbers::sqrt3 * deviation);
}

}  // namespace

void constant_(const Tensor& tensor, double value) { tensor.detach().fill_(value); }

void uniform_(const Tensor& tensor, double low, double high) {
  tensor.detach().copy_(uniform(low, high, tensor.shape(), tensor.dtype()));
}

void normal_(const Tensor& tensor, double mean, double deviation) {
  tensor.detach().copy_(normal(mean, deviation, tensor.shape(), tensor.dtype()));
}

void trunc_normal_(const Tensor& tensor, double mean, double deviation, double low, double high) {
  const auto share_below = [&](double value) { return std::erf((value - mean) / deviation / std::numbers::sqrt2); };
  require(deviation > 0 && share_below(high) - share_below(low) > 1e-12,
          "trunc_normal_: [{}, {}] holds next to nothing of a distribution about {} with a deviation of {}", low, high,
          mean, deviation);
  const Tensor shares = uniform(share_below(low), share_below(high), tensor.shape(), kFloat64);
  tensor.detach().copy_(clamp(mean + deviation * std::numbers::sqrt2 * erfinv(shares), low, high));
}

void orthogonal_(const Tensor& weight, double gain) {
  const bool is_wide = fan(weight, 0) > static_cast<double>(weight.size(0));
  const Tensor noise = randn(weight.shape(), weight.dtype()).flatten(1);
  const auto [q, r] = linalg::qr(is_wide ? noise.mT() : noise);
  // With a positive diagonal in R, every Q is as likely as any other.
  const Tensor fair = q * where(diagonal(r) < 0, -1, 1) * gain;
  weight.detach().copy_((is_wide ? fair.mT() : fair).reshape(weight.shape()));
}

void xavier_uniform_(const Tensor& weight, double gain) {
  uniform_with_deviation(weight, xavier_deviation(weight, gain));
}
void xavier_normal_(const Tensor& weight, double gain) { normal_(weight, 0, xavier_deviation(weight, gain)); }
void kaiming_uniform_(const Tensor& weight, double slope) {
  uniform_with_deviation(weight, kaiming_deviation(weight, slope));
}
void kaiming_normal_(const Tensor& weight, double slope) { normal_(weight, 0, kaiming_deviation(weight, slope)); }

}  // namespace backtape::nn::init
