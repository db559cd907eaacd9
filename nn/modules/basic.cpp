#include <backtape/autograd/ops.h>
#include <backtape/nn/modules/basic.h>

#include <cmath>

namespace backtape::nn {

Tensor default_weight(const Shape& shape, int64_t fan_in) {
  for (const int64_t size : shape)
    require(size > 0, "a layer's sizes must be positive, and its weight would be {}", shape);
  const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
  // A kernel's places come first, then the input channels, then the outputs.
  Shape order;
  Shape back = shape;
  for (int64_t axis = 2; axis < shape.size(); ++axis) order.push_back(axis);
  if (shape.size() > 1) order.push_back(1);
  order.push_back(0);
  for (int64_t place = 0; place < order.size(); ++place) back[order[place]] = place;
  return uniform(-bound, bound, shape).permute(order).contiguous().permute(back).detach();
}

Linear::Linear(int64_t in_features, int64_t out_features, LinearOptions options)
    : Layer(in_features, out_features, options),
      weight(add_parameter("weight", default_weight({out_features, in_features}, in_features))),
      bias(add_parameter("bias", options.bias ? default_weight({out_features}, in_features) : Tensor())) {}

Tensor Linear::forward(const Tensor& x) const { return linear(x, weight, bias); }

std::string Linear::settings() const { return fmt::format("{}, {}", weight.size(1), weight.size(0)); }

Flatten::Flatten(Axis first, Axis last) : Layer(first, last), first_(first), last_(last) {}
Unflatten::Unflatten(Axis axis, const Shape& sizes) : Layer(axis, sizes), axis_(axis), sizes_(sizes) {}

Dropout::Dropout(double p) : Layer(p), p_(p) {
  require(p >= 0 && p <= 1, "Dropout: p must lie in [0, 1], and is {}", p);
}

Tensor Dropout::forward(const Tensor& x) const { return dropout(x, p_, is_training()); }

Dropout2d::Dropout2d(double p) : Layer(p), p_(p) {
  require(p >= 0 && p <= 1, "Dropout2d: p must lie in [0, 1], and is {}", p);
}

Embedding::Embedding(int64_t count, int64_t width, EmbeddingOptions options)
    : Layer(count, width, options), weight(add_parameter("weight", randn({count, width}))), options_(options) {
  if (options.padding_idx) weight.detach()[*options.padding_idx] = 0;
}

Tensor Embedding::forward(const Tensor& indices) const {
  Tensor rows = embedding(indices, weight);
  if (!options_.padding_idx) return rows;
  return where(indices.unsqueeze(-1) == (*options_.padding_idx + weight.size(0)) % weight.size(0), rows.detach(), rows);
}

}  // namespace backtape::nn
