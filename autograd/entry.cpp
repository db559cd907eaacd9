#include <backtape/autograd/entry.h>
#include <backtape/autograd/kernels/pool.h>

#include <algorithm>
#include <new>

namespace backtape {
namespace detail {

Entry& Entry::create(const char* name, std::span<Tensor> results, std::span<const Tensor* const> inputs,
                     std::size_t rule_bytes) {
  const std::size_t bytes = sizeof(Entry) + inputs.size() * sizeof(Edge) + results.size() * sizeof(Output) + rule_bytes;
  auto* const entry = new (pool::allocate(bytes)) Entry;
  entry->name = name;
  entry->where = context.op != nullptr ? context.op->where : Location();
  entry->block_bytes_ = bytes;
  entry->input_count_ = static_cast<std::uint32_t>(inputs.size());
  entry->output_count_ = static_cast<std::uint32_t>(results.size());

  // An input may come from another thread, whose positions run ahead of this one's.
  std::uint64_t position = context.tape_position;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const bool needed = inputs[i]->defined() && inputs[i]->requires_grad();
    const Edge* edge = new (&entry->inputs()[i]) Edge(needed ? inputs[i]->impl().edge : Edge());
    if (needed) position = std::max(position, edge->entry->position);
  }
  // Leaves stay at position 0, so that a sweep which fails has not touched any `grad` yet.
  if (!inputs.empty()) entry->position = context.tape_position = position + 1;

  Ref first_owner(entry);
  for (std::uint32_t i = 0; i < results.size(); ++i) {
    TensorImpl& result = results[i].impl();
    new (&entry->outputs()[i]) Output(result);
    if (!is_floating(result.dtype)) continue;
    result.edge = {first_owner ? std::exchange(first_owner, {}) : Ref<Entry>::share(entry), i};
    result.requires_grad = true;
  }
  return *entry;
}

void Entry::drop_rule() {
  if (const RuleType* type = std::exchange(rule_type, nullptr)) type->destroy(rule());
}

void Entry::destroy(Entry* entry) {
  // Destroying an entry releases its inputs. They queue up here, so a long chain needs no recursion.
  constinit thread_local Entry* doomed = nullptr;
  constinit thread_local bool destroying = false;
  entry->next_doomed_ = std::exchange(doomed, entry);
  if (destroying) return;
  destroying = true;
  while (doomed != nullptr) {
    Entry* const next = std::exchange(doomed, doomed->next_doomed_);
    next->drop_rule();
    std::ranges::destroy(next->inputs());
    std::ranges::destroy(next->outputs());
    pool::release(next, next->block_bytes_);
  }
  destroying = false;
}

std::uint64_t layout_hash(const std::byte* first, const Shape& strides) {
  auto hash = reinterpret_cast<std::uintptr_t>(first);
  for (const int64_t stride : strides) hash = hash * 0x9E3779B97F4A7C15 + static_cast<std::uint64_t>(stride);
  return hash;
}

void check_history(const TensorImpl& x) {
  require(x.rewrites == x.base->rewrites,
          "this view of shape {} was taken before its base was changed in place, so its gradient would be "
          "wrong; take the view again after the change",
          x.shape);
}

namespace {

Watch* find_watch(const Tensor& x) {
  const Edge& edge = x.impl().edge;
  return edge.entry ? edge.entry->outputs()[edge.output].watch.get() : nullptr;
}

Watch& make_watch(const Tensor& x, const char* caller) {
  const Edge& edge = x.impl().edge;
  require(static_cast<bool>(edge.entry), "{}: the tensor does not require a gradient", caller);
  std::unique_ptr<Watch>& watch = edge.entry->outputs()[edge.output].watch;
  if (!watch) watch = std::make_unique<Watch>();
  return *watch;
}

}  // namespace
}  // namespace detail

bool Tensor::is_leaf() const { return !impl().edge.entry || impl_->edge.entry->is_leaf(); }

Tensor Tensor::requires_grad_(bool wanted) const {
  if (wanted == requires_grad()) return *this;
  require(is_leaf(), "requires_grad_: only a leaf can be changed; use detach() on the result of an op");
  require(is_floating(dtype()), "requires_grad_: only float tensors have gradients, and this is {}", dtype());
  if (!impl_->edge.entry) {
    Tensor self = *this;
    detail::Entry::create("leaf", {&self, 1}, {}, 0);
    impl_->base = {};  // a leaf's history starts with itself
    impl_->detached_at = 0;
  }
  impl_->requires_grad = wanted;
  detail::make_watch(*this, "requires_grad_").keeps_grad = wanted;
  return *this;
}

Tensor Tensor::grad() const {
  const detail::Watch* watch = detail::find_watch(*this);
  return watch != nullptr ? watch->grad : Tensor();
}

void Tensor::set_grad(const Tensor& gradient) const {
  if (!gradient.defined()) {
    if (detail::Watch* watch = detail::find_watch(*this)) watch->grad = Tensor();
    return;
  }
  require(gradient.shape() == shape() && gradient.dtype() == dtype(), "set_grad: a {} {} tensor got a {} {} gradient",
          dtype(), shape(), gradient.dtype(), gradient.shape());
  detail::make_watch(*this, "set_grad").grad = gradient.detach();
}

void Tensor::retain_grad() const {
  require(requires_grad(), "retain_grad: the tensor does not require a gradient");
  detail::make_watch(*this, "retain_grad").keeps_grad = true;
}

HookHandle Tensor::register_hook(Hook hook) const {
  auto& hooks = detail::make_watch(*this, "register_hook").hooks;
  if (hooks.size() == hooks.capacity()) std::erase_if(hooks, [](const auto& other) { return !*other; });
  return HookHandle(hooks.emplace_back(std::make_shared<Hook>(std::move(hook))));
}

void HookHandle::remove() const {
  if (const auto hook = hook_.lock()) *hook = nullptr;
}

}  // namespace backtape
