#include <backtape/autograd/entry.h>
#include <backtape/autograd/storage.h>
#include <backtape/autograd/wrapper.h>

#include <algorithm>

namespace backtape::detail {
namespace {

/// Whether x's transform has ended, or is running one of its own rules.
bool is_stale(const Tensor* x) {
  return x->defined() && x->impl().wrapper && !x->impl().wrapper->transform->is_running();
}

/// A view of x, with its history, and without its stale wrapper.
Tensor peeled(const Tensor& x) {
  const Wrapper& wrapper = *x.impl().wrapper.get();
  const Transform& transform = *wrapper.transform;
  require(!transform.is_on_another_thread(), "a tensor from inside {} was used on another thread", transform.name);
  require(transform.shows_values, "a tensor from inside {} was used after that had ended", transform.name);
  Tensor plain = alias(x);
  tie_to_base(plain, x);
  share_history(plain, x);
  plain.impl().wrapper = wrapper.value.impl().wrapper;
  return plain;
}

}  // namespace

void destroy(Counted* object, std::type_identity<Wrapper> /*type*/) { pool::destroy(static_cast<Wrapper*>(object)); }

Tensor Transform::wrap(Tensor value, Tensor tangent) const {
  Tensor handle = alias(value);
  handle.impl().wrapper =
      Ref(new (pool::allocate(sizeof(Wrapper))) Wrapper{{}, shared_from_this(), std::move(value), std::move(tangent)});
  return handle;
}

const Wrapper* Transform::unwrap(const Tensor& x) const {
  const Wrapper* const wrapper = x.defined() ? x.impl().wrapper.get() : nullptr;
  return wrapper != nullptr && wrapper->transform.get() == this ? wrapper : nullptr;
}

bool Transform::is_running() const {
  const Transform* running = context.transform;
  while (running != nullptr && running != this) running = running->outer;
  return running != nullptr;
}

bool is_wrapped(const Tensor& x) {
  const Wrapper* const wrapper = x.defined() ? x.impl().wrapper.get() : nullptr;
  if (wrapper == nullptr) return false;
  const Transform& transform = *wrapper->transform;
  return (transform.is_running() && !transform.is_paused()) || transform.is_on_another_thread() ||
         is_wrapped(wrapper->value);
}

void require_readable(const Tensor& x) {
  for (const Wrapper* at = x.impl().wrapper.get(); at != nullptr; at = at->value.impl().wrapper.get()) {
    require(at->transform->shows_values, "the values of a {} tensor cannot be read inside {}", x.shape(),
            at->transform->name);
  }
}

Tensor without_history(const Tensor& x) {
  const Override unrecorded(context.grad_enabled, false);
  return is_wrapped(x) ? x.clone() : x.detach();
}

Values intercept(const Primitive& op, Inputs inputs) {
  if (std::ranges::any_of(inputs, is_stale)) {
    Values current;
    for (const Tensor* x : inputs) current.push_back(is_stale(x) ? peeled(*x) : *x);
    return op.dispatch(addresses_of(current));
  }
  const Transform& transform = *context.transform;
  bool is_concerned = false;
  for (const Tensor* x : inputs) {
    if (!x->defined() || transform.is_paused()) continue;
    check_history(x->impl());
    is_concerned |= transform.unwrap(*x) != nullptr;
  }
  if (Tensor result = is_concerned ? op.composed(inputs) : Tensor(); result.defined()) return {std::move(result)};

  Values values;
  {
    const Override outside(context.transform, transform.outer);
    values = is_concerned ? transform.apply(op, inputs) : op.dispatch(inputs);
  }
  const std::span<const Tensor> results(values.data(), op.result_count(values.size()));
  if (!is_grad_enabled()) pass_on_detach(results, inputs);
  if (!is_concerned) return values;
  for (const Tensor& result : results) {
    const Wrapper* const wrapper = transform.unwrap(result);
    const bool is_view = wrapper != nullptr && wrapper->value.impl().base && share_storage(result, *inputs[0]);
    if (is_view) tie_to_base(result, *inputs[0]);
  }
  op.record(inputs, values);
  return values;
}

}  // namespace backtape::detail
