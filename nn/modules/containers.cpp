#include <backtape/nn/modules/containers.h>

namespace backtape::nn {

Functional::Functional(const std::function<Tensor(const Tensor&)>& function) : Layer(function), function_(function) {}

Sequential::Sequential(std::initializer_list<Inner> inner) {
  for (const Inner& one : inner) append(std::move(*one.module));
}

Module& Sequential::child_at(int64_t index) const {
  require(index >= -size() && index < size(), "Sequential: there is no module {} among {}", index, size());
  return *children()[index < 0 ? index + size() : index];
}

Tensor Sequential::forward(const Input& x, int64_t index) { return call_child(child_at(index), x); }

Tensor Sequential::forward(const Input& x) {
  Tensor value = children().empty() ? Tensor(x) : call_child(*children()[0], x);
  for (size_t i = 1; i < children().size(); ++i) value = donate_to_child(*children()[i], std::move(value), x.where);
  return value;
}

std::unique_ptr<Module> Sequential::rebuilt() const {
  if (typeid(*this) != typeid(Sequential))
    fail("clone: cannot make another {}; use nn::clone(model, arguments...)", describe());
  auto twin = std::make_unique<Sequential>();
  twin->adopt_twins(*this);
  return twin;
}

}  // namespace backtape::nn
