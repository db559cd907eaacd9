#include <backtape/autograd/entry.h>
#include <backtape/autograd/ops/random.h>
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
  require(transform.shows_values(), "a tensor from inside {} was used after that had ended", transform.name);
  Tensor plain = alias(x);
  tie_to_base(plain, x);
  share_history(plain, x);
  plain.impl().wrapper = wrapper.value.impl().wrapper;
  return plain;
}

/// The transform that hides x's values, or null.
const Transform* hider_of(const Tensor& x) {
  if (!x.defined()) return nullptr;
  for (const Wrapper* at = x.impl().wrapper.get(); at != nullptr; at = at->value.impl().wrapper.get()) {
    if (!at->transform->shows_values()) return at->transform.get();
  }
  for (Transform* at = context.transform; at != nullptr; at = at->outer) {
    if (at->type == Transform::Type::Trace && at->follows(x)) return at;
  }
  return nullptr;
}

void require_current(const Tensor& x) {
  require(!x.impl().storage->is_superseded,
          "this {} tensor shared its memory with one that was then changed in place inside a transform; take it again "
          "after the change",
          x.shape());
}

}  // namespace

void destroy(Counted* object, std::type_identity<Wrapper> /*type*/) { pool::destroy(static_cast<Wrapper*>(object)); }

Transform::Transform(const char* transform_name, Type of_type, Location caller)
    : name(transform_name), type(of_type), where(caller), birth_(next_storage_id()) {}

Tensor Transform::wrap(Tensor appearance, Tensor value, Tensor tangent) const {
  appearance.impl().wrapper =
      Ref(new (pool::allocate(sizeof(Wrapper))) Wrapper{{}, shared_from_this(), std::move(value), std::move(tangent)});
  return appearance;
}

bool Transform::varies(Generator* generator) const {
  if (generator == nullptr || !isolates()) return false;
  // One that the function seeds for itself gives the same numbers in every call.
  return generator == &default_generator() || generator->birth() < birth_ ||
         generator->birth() > context.last_storage_id;
}

bool Transform::is_running() const {
  const Transform* running = context.transform;
  while (running != nullptr && running != this) running = running->outer;
  return running != nullptr;
}

bool has_tangent(const Tensor& x) {
  const Wrapper* const wrapper = x.defined() ? x.impl().wrapper.get() : nullptr;
  if (wrapper == nullptr) return false;
  const Transform& transform = *wrapper->transform;
  const bool is_live = (transform.is_running() && !transform.is_paused()) || transform.is_on_another_thread();
  return (transform.shows_values() && is_live) || has_tangent(wrapper->value);
}

bool is_hidden(const Tensor& x) { return hider_of(x) != nullptr; }

bool is_batched(const Tensor& x) {
  const Transform* const hider = hider_of(x);
  return hider != nullptr && hider->type != Transform::Type::Trace;
}

void require_readable(const Tensor& x) {
  if (const Transform* const hider = hider_of(x)) {
    throw UnreadableError(with_op_and_line(
        fmt::format("the values of this {} tensor cannot be read inside the {} at {}, where it stands for {}; use ops "
                    "such as where",
                    x.shape(), hider->name, to_string(hider->where),
                    hider->type == Transform::Type::Trace ? "those of every later call" : "a whole batch")));
  }
  require_current(x);
}

void require_changeable(const Tensor& x, const Tensor& values) {
  for (const Transform* at = context.transform; at != nullptr; at = at->outer) {
    require(at->made(x) || (!at->isolates() && hider_of(values) != at),
            "{} cannot follow this change in place to a {} tensor from outside its function. Return the new values "
            "instead; for batch norm, call eval()",
            at->name, x.shape());
  }
}

void refuse_if_isolated(const char* what, Location where, const char* advice) {
  for (const Transform* at = context.transform; at != nullptr; at = at->outer) {
    if (at->isolates()) with_caller(what, where, [&] { fail("it cannot be used inside {}; {}", at->name, advice); });
  }
}

Tensor differentiable_stand_in(const Tensor& x) {
  if (!is_grad_enabled() || !x.requires_grad()) return without_history(x).requires_grad_();
  Tensor view = x.reshape(x.shape());
  Entry& entry = *view.impl().edge.entry.get();
  entry.source = &entry;
  return view;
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
  Transform& transform = *context.transform;
  bool is_concerned = transform.varies(op.generator());
  for (const Tensor* x : inputs) {
    if (!x->defined() || transform.is_paused()) continue;
    check_history(x->impl());
    require_current(*x);
    is_concerned |= transform.follows(*x);
  }
  Values values;
  {
    const Override outside(context.transform, transform.outer);
    values = is_concerned ? transform.apply(op, inputs) : transform.pass_on(op, inputs);
  }
  if (values.empty() && op.category() == Category::Fused) return op.composed(inputs);

  const std::span<const Tensor> results(values.data(), op.result_count(values.size()));
  if (!is_grad_enabled()) pass_on_detach(results, inputs);
  if (!is_concerned) return values;
  for (const Tensor& result : results) {
    const Wrapper* const wrapper = transform.unwrap(result);
    const bool is_view = wrapper != nullptr && (wrapper->value.defined() ? wrapper->value : result).impl().base &&
                         share_storage(result, *inputs[0]);
    if (is_view) tie_to_base(result, *inputs[0]);
  }
  op.record(inputs, values);
  return values;
}

}  // namespace backtape::detail
