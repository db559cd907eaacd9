#pragma once

// A transform that changes nothing, but lets no value be read, as one that batches or traces would not.

#include <backtape/autograd/entry.h>
#include <backtape/autograd/wrapper.h>

namespace backtape {

struct HidingTransform final : detail::Transform {
  HidingTransform() : Transform("hiding", false) {}

  Tensor shown(const Tensor& x) const { return unwrap(x) != nullptr ? unwrap(x)->value : x; }
  detail::Values apply(const detail::Primitive& op, detail::Inputs inputs) const override {
    detail::Values plain;
    for (const Tensor* x : inputs) plain.push_back(shown(*x));
    detail::Values values = op.dispatch(detail::addresses_of(plain));
    for (Tensor& value : values) value = value.defined() ? wrap(value) : value;
    return values;
  }
};

inline Tensors with_hidden_values(const std::function<Tensors(const Tensors&)>& function, Tensors tensors) {
  const auto transform = std::make_shared<HidingTransform>();
  for (Tensor& x : tensors) {
    const Tensor hidden = transform->wrap(x);
    detail::share_history(hidden, x);
    x = hidden;
  }
  const detail::Transform::Scope scope(*transform);
  tensors = function(tensors);
  for (Tensor& x : tensors) x = transform->shown(x);
  return tensors;
}

}  // namespace backtape
