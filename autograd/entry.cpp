#include <backtape/autograd/entry.h>
#include <backtape/autograd/wrapper.h>

#include <unordered_set>

namespace backtape {
namespace detail {

void Entry::destroy(Entry* entry) {
  // Destroying an entry releases its inputs. They queue up here, so a long chain needs no recursion.
  constinit thread_local Entry* queue = nullptr;
  constinit thread_local bool destroying = false;
  entry->next_to_destroy = std::exchange(queue, entry);
  if (destroying) return;
  destroying = true;
  while (queue != nullptr) {
    Entry* const next = std::exchange(queue, queue->next_to_destroy);
    next->prefetch_earlier();
    next->release_saved();
    std::ranges::destroy(next->inputs());
    std::ranges::destroy(next->outputs());
    pool::release(next, next->block_bytes_);
  }
  destroying = false;
}

void destroy(Counted* object, std::type_identity<Entry> /*type*/) { Entry::destroy(static_cast<Entry*>(object)); }

std::vector<Entry*> entries_of(const Tensor& value) {
  if (!value.requires_grad()) return {};
  const Edge& root = value.impl().edge;
  if (root.entry->is_leaf()) return {root.entry.get()};
  std::vector<Entry*> inner;
  for_each_entry({&root, 1}, 0, [&](Entry& entry) { inner.push_back(&entry); });
  std::vector<Entry*> entries;
  std::unordered_set<const Entry*> leaves;
  for (Entry* entry : inner) {
    for (const Edge& edge : entry->inputs()) {
      if (edge.entry && edge.entry->is_leaf() && leaves.insert(edge.entry.get()).second)
        entries.push_back(edge.entry.get());
    }
  }
  entries.insert(entries.end(), inner.rbegin(), inner.rend());
  return entries;
}

bool depends_on(const Tensor& x, const Tensor& other) {
  if (!x.requires_grad() || !other.requires_grad()) return false;
  const Edge& wanted = other.impl().edge;
  const auto is_wanted = [&](const Edge& edge) {
    return edge.entry.get() == wanted.entry.get() && edge.output == wanted.output;
  };
  bool found = is_wanted(x.impl().edge);
  for_each_entry({&x.impl().edge, 1}, wanted.entry->position,
                 [&](Entry& entry) { found |= std::ranges::any_of(entry.inputs(), is_wanted); });
  return found;
}

void share_history(const Tensor& to, const Tensor& from) {
  to.impl().set_history(from.requires_grad() ? from.impl().edge : Edge());
  to.impl().detached_at = from.impl().detached_at;
}

void announce(std::span<const Tensor> results, Inputs inputs) {
  const bool are_sharded =
      std::ranges::any_of(inputs, [](const Tensor* x) { return x->defined() && x->impl().sharded; });
  for (const Tensor& result : results) {
    if (are_sharded && !result.impl().sharded) result.impl().sharded = true;
    if (context.op == nullptr || !context.op->backward) notify_produced(result);
  }
}

namespace {

GradState* find_state(const Tensor& x) {
  const Edge& edge = x.impl().edge;
  return edge.entry ? edge.entry->outputs()[edge.output].state.get() : nullptr;
}

GradState& make_state(const Tensor& x, const char* caller) {
  const Edge& edge = x.impl().edge;
  require(static_cast<bool>(edge.entry), "{}: the tensor does not require a gradient", caller);
  std::unique_ptr<GradState>& state = edge.entry->outputs()[edge.output].state;
  if (!state) state = std::make_unique<GradState>();
  return *state;
}

}  // namespace
}  // namespace detail

bool Tensor::is_leaf() const { return !impl().edge.entry || impl_->edge.entry->is_leaf(); }

Tensor Tensor::requires_grad_(bool wanted) const {
  if (wanted == requires_grad()) return *this;
  require(is_leaf(), "requires_grad_: only a leaf can be changed; use detach() on the result of an op");
  require(is_floating(dtype()), "requires_grad_: only float tensors have gradients, and this is {}", dtype());
  if (!impl_->edge.entry) {
    detail::Entry::create("leaf", detail::Inputs(), {this, 1}, 1, 0);
    impl_->base = {};  // a leaf's history starts with itself
    impl_->detached_at = 0;
  }
  impl_->requires_grad = wanted;
  detail::make_state(*this, "requires_grad_").keeps_grad = wanted;
  return *this;
}

Tensor Tensor::grad(Location where) const {
  if (is_transforming()) {
    detail::with_caller("grad()", where, [] {
      require(!detail::is_tracing(), "a compiled function cannot read it; pass it as an argument");
    });
  }
  const detail::GradState* state = detail::find_state(*this);
  return state != nullptr ? state->grad : Tensor();
}

void Tensor::set_grad(const Tensor& gradient, Location where) const {
  detail::refuse_if_isolated("set_grad", where, "return the gradient instead");
  if (!gradient.defined()) {
    if (detail::GradState* state = detail::find_state(*this)) state->grad = Tensor();
    return;
  }
  require(gradient.shape() == shape() && gradient.dtype() == dtype(), "set_grad: a {} {} tensor got a {} {} gradient",
          dtype(), shape(), gradient.dtype(), gradient.shape());
  require(!detail::is_wrapped(gradient), "set_grad: a grad() cannot hold a tensor of a transform; detach() it");
  detail::make_state(*this, "set_grad").grad = gradient.detach();
}

void Tensor::retain_grad(Location where) const {
  detail::refuse_if_isolated("retain_grad", where, "use grad(output, inputs)");
  require(requires_grad(), "retain_grad: the tensor does not require a gradient");
  detail::make_state(*this, "retain_grad").keeps_grad = true;
}

HookHandle Tensor::register_hook(Hook hook, Location where) const {
  if (impl().wrapper && detail::is_hidden(*this)) detail::refuse_if_isolated("register_hook", where, "use custom_op");
  require(hook != nullptr, "register_hook: the function is empty");
  auto& hooks = detail::make_state(*this, "register_hook").hooks;
  if (hooks.size() == hooks.capacity()) std::erase_if(hooks, [](const auto& other) { return !*other; });
  // Each call holds the one function, which may keep state, or remove itself.
  const auto call = [shared = std::make_shared<Hook>(std::move(hook))](const Tensor& gradient) {
    return (*shared)(gradient);
  };
  return HookHandle(hooks.emplace_back(std::make_shared<Hook>(call)));
}

void* Tensor::attachment(const std::type_info& type, std::shared_ptr<void> (*make)()) const {
  if (!impl().edge.entry || !is_leaf()) return nullptr;
  std::shared_ptr<void>& found = detail::make_state(*this, "attachment").attachments[type];
  if (!found) found = make();
  return found.get();
}

void HookHandle::remove() const {
  if (const auto hook = hook_.lock()) clear_(hook.get());
}

}  // namespace backtape
