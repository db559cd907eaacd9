#include <backtape/autograd/backward.h>
#include <backtape/autograd/entry.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/transforms/functional.h>
#include <backtape/autograd/wrapper.h>

#include <algorithm>
#include <set>

namespace backtape {
namespace {

/// One recorded call of a function, on stand-ins for its inputs.
class RecordedCall {
 public:
  RecordedCall(const TensorFunction& function, const Tensors& given) {
    std::set<const detail::Entry*> own_leaves;
    for (const Tensor& input : given) {
      const bool continues = was_recording_ && input.requires_grad();
      inputs.push_back(continues ? input.reshape(input.shape()) : detail::without_history(input).requires_grad_());
      if (!continues) own_leaves.insert(inputs.back().impl().edge.entry.get());
    }
    output = function(inputs);
    differentiable_ =
        was_recording_ && std::ranges::any_of(detail::entries_of(output), [&](const detail::Entry* entry) {
          return entry->is_leaf() && !own_leaves.contains(entry);
        });
  }

  /// Gradients as the caller gets them.
  Tensors pull_back(const Tensors& from, const Tensors& to, const Tensors& upstream) const {
    const bool records = differentiable_ || (was_recording_ && std::ranges::any_of(upstream, detail::needs_gradient));
    return grad(from, to, upstream, {.create_graph = records, .retain_graph = true, .allow_unused = true}, {});
  }
  /// The output's gradients, to differentiate further.
  Tensors recorded_gradients() const {
    return grad({output}, inputs, {}, {.create_graph = true, .allow_unused = true}, {});
  }
  Tensor value() const { return differentiable_ ? output : detail::without_history(output); }

  Tensors jacobian_of(const Tensor& result) const {
    std::vector<Tensors> rows(inputs.size());
    for (int64_t element = 0; element < result.numel(); ++element) {
      const Tensor unit = (arange(result.numel()) == element).reshape(result.shape());
      const Tensors gradients = pull_back({result}, inputs, {unit});
      for (size_t i = 0; i < inputs.size(); ++i) rows[i].push_back(gradients[i]);
    }
    Tensors blocks;
    for (size_t i = 0; i < inputs.size(); ++i) {
      Shape shape = result.shape();
      for (const int64_t size : inputs[i].shape()) shape.push_back(size);
      blocks.push_back(rows[i].empty() ? zeros(shape, inputs[i].dtype()) : stack(rows[i]).reshape(shape));
    }
    return blocks;
  }

  Tensors inputs;
  Tensor output;

 private:
  bool was_recording_ = is_grad_enabled();
  detail::Override<bool> recording_{detail::context.grad_enabled, true};
  bool differentiable_ = false;
};

void require_one_element(const char* name, const Tensor& value) {
  require(value.numel() == 1, "{}: the function gives the shape {}, not one element", name, value.shape());
}

ValueAnd<Tensor> only(const ValueAnd<Tensors>& result) { return {result.value, result.derivative[0]}; }

}  // namespace

void detail::require_alike(const char* name, const Tensors& inputs, const Tensors& v) {
  require(inputs.size() == v.size(), "{}: {} inputs have {} vectors", name, inputs.size(), v.size());
  for (size_t i = 0; i < v.size(); ++i) {
    require(inputs[i].shape() == v[i].shape(), "{}: input {} has the shape {}, and its vector {}", name, i,
            inputs[i].shape(), v[i].shape());
  }
}

ValueAnd<Tensors> value_and_grad(const TensorFunction& function, const Tensors& inputs) {
  const RecordedCall call(function, inputs);
  require_one_element("value_and_grad", call.output);
  return {call.value(), call.pull_back({call.output}, call.inputs, {})};
}

ValueAnd<Tensors> vjp(const TensorFunction& function, const Tensors& inputs, const Tensor& v) {
  const RecordedCall call(function, inputs);
  require(v.shape() == call.output.shape(), "vjp: the value has the shape {}, and the vector {}", call.output.shape(),
          v.shape());
  return {call.value(), call.pull_back({call.output}, call.inputs, {v})};
}

ValueAnd<Tensors> hvp(const TensorFunction& function, const Tensors& inputs, const Tensors& v) {
  detail::require_alike("hvp", inputs, v);
  const RecordedCall call(function, inputs);
  require_one_element("hvp", call.output);
  return {call.value(), call.pull_back(call.recorded_gradients(), call.inputs, v)};
}

Tensors jacobian(const TensorFunction& function, const Tensors& inputs) {
  const RecordedCall call(function, inputs);
  return call.jacobian_of(call.output);
}

std::vector<Tensors> hessian(const TensorFunction& function, const Tensors& inputs) {
  const RecordedCall call(function, inputs);
  require_one_element("hessian", call.output);
  std::vector<Tensors> blocks;
  for (const Tensor& gradient : call.recorded_gradients()) blocks.push_back(call.jacobian_of(gradient));
  return blocks;
}

ValueAnd<Tensor> value_and_grad(const TensorFunction& function, const Tensor& input) {
  return only(value_and_grad(function, Tensors{input}));
}
ValueAnd<Tensor> vjp(const TensorFunction& function, const Tensor& input, const Tensor& v) {
  return only(vjp(function, Tensors{input}, v));
}
ValueAnd<Tensor> hvp(const TensorFunction& function, const Tensor& input, const Tensor& v) {
  return only(hvp(function, Tensors{input}, Tensors{v}));
}
Tensor jacobian(const TensorFunction& function, const Tensor& input) { return jacobian(function, Tensors{input})[0]; }
Tensor hessian(const TensorFunction& function, const Tensor& input) { return hessian(function, Tensors{input})[0][0]; }

}  // namespace backtape
