// What the primitives' rules for vmap share.

#include <backtape/autograd/kinds.h>
#include <backtape/autograd/ops/joining.h>
#include <backtape/autograd/ops/views.h>

#include <algorithm>

namespace backtape::detail {

Tensor moved_axis(const Tensor& x, int64_t from, int64_t to) {
  Shape order;
  for (int64_t axis = 0; axis < x.dim(); ++axis) order.push_back(axis);
  return from == to ? x : x.permute(order.without(from).inserted(to, from));
}

Tensor BatchStep::mapped(size_t input) const {
  const Tensor& x = inputs[input];
  return !x.defined() || is_mapped[input] != 0 ? x : x.expand(x.shape().inserted(0, size));
}

Tensor BatchStep::aligned(size_t input, int64_t rank) const {
  const Tensor& x = inputs[input];
  if (is_mapped[input] == 0 || x.dim() > rank) return x;
  Shape shape = x.shape();
  while (shape.size() <= rank) shape = shape.inserted(1, 1);
  return x.reshape(shape);
}

Tensor BatchStep::folded(size_t input, int64_t axis) const {
  return moved_axis(mapped(input), 0, axis).flatten(axis, axis + 1);
}

Tensor BatchStep::unfolded(const Tensor& result, int64_t axis) const {
  return moved_axis(result.reshape(result.shape().with(axis, result.size(axis) / size).inserted(axis, size)), axis, 0);
}

Values batch_by_broadcasting(const BatchStep& step) {
  int64_t rank = 0;
  for (size_t i = 0; i < step.inputs.size(); ++i) rank = std::max(rank, step.example_rank(i));
  Values inputs(step.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = step.aligned(i, rank);
  return step.op.dispatch(addresses_of(inputs));
}

Values batch_by_looping(const BatchStep& step) {
  std::vector<Tensors> columns;
  Values inputs(step.inputs.begin(), step.inputs.end());
  for (int64_t example = 0; example < step.size; ++example) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (step.is_mapped[i] != 0) inputs[i] = select(step.inputs[i], 0, example);
    }
    const Values values = step.op.dispatch(addresses_of(inputs));
    columns.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i) columns[i].push_back(values[i]);
  }
  Values stacked;
  for (const Tensors& column : columns) stacked.push_back(column[0].defined() ? stack(column) : Tensor());
  return stacked;
}

Values batch_by_folding(const BatchStep& step) {
  Values inputs(step.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = step.folded(i, 0);
  Values values = step.op.dispatch(addresses_of(inputs));
  for (Tensor& value : values) value = step.unfolded(value, 0);
  return values;
}

Values batch_unchanged(const BatchStep& step) { return batch_as(step.op, step); }

Values batch_as(const Primitive& op, const BatchStep& step) {
  Values inputs(step.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = step.mapped(i);
  return op.dispatch(addresses_of(inputs));
}

}  // namespace backtape::detail
