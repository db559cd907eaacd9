#include <backtape/autograd/entry.h>
#include <backtape/autograd/wrapper.h>

#include <unordered_set>

namespace backtape {
namespace detail {

Entry& Entry::create(const Kind& kind, Inputs inputs, std::span<const Tensor> values, std::size_t result_count,
                     std::size_t primitive_bytes) {
  const auto is_needed = [&](std::size_t i) { return inputs[i]->defined() && inputs[i]->requires_grad(); };
  const auto first_bits = [](std::size_t count) { return (1U << std::min(count, kFirstValueBit)) - 1; };
  unsigned reads = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) reads |= is_needed(i) ? kind.reads[std::min<std::size_t>(i, 2)] : 0;
  if (reads != 0) reads &= first_bits(inputs.size()) | first_bits(values.size()) << kFirstValueBit;

  const std::size_t bytes = sizeof(Entry) + inputs.size() * sizeof(Edge) + result_count * sizeof(Output) +
                            count_bits(reads) * sizeof(Saved) + primitive_bytes;
  auto* const entry = new (pool::allocate(bytes)) Entry;
  Ref owner(entry);
  entry->name = kind.name;
  entry->where = context.op != nullptr ? context.op->where : Location();
  entry->block_bytes_ = bytes;
  entry->reads_ = static_cast<Reads>(reads);
  entry->input_count_ = static_cast<std::uint32_t>(inputs.size());
  entry->output_count_ = static_cast<std::uint32_t>(result_count);

  // An input may come from another thread, whose positions run ahead of this one's.
  std::uint64_t position = context.tape_position;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Edge* edge = new (&entry->inputs()[i]) Edge(is_needed(i) ? inputs[i]->impl().edge : Edge());
    if (edge->entry) position = std::max(position, edge->entry->position);
  }
  // Leaves stay at position 0, so that a sweep which fails has not touched any `grad` yet.
  if (!inputs.empty()) entry->position = context.tape_position = position + 1;
  for (std::size_t i = 0; i < result_count; ++i)
    new (&entry->outputs()[i]) Output{values[i].shape(), values[i].dtype()};

  // Results are saved before they are tied to the entry, which would otherwise own itself.
  for (; reads != 0; reads &= reads - 1, ++entry->saved_count_) {
    const std::size_t bit = std::countr_zero(reads);
    const Tensor& x = bit < kFirstValueBit ? *inputs[bit] : values[bit - kFirstValueBit];
    x.defined() ? new (entry->room()) Saved(x) : new (entry->room()) Saved();
  }
  for (std::uint32_t i = 0; i < result_count; ++i) {
    TensorImpl& result = values[i].impl();
    if (!is_floating(result.dtype)) continue;
    result.edge = {owner ? std::exchange(owner, {}) : Ref<Entry>::share(entry), i};
    result.requires_grad = true;
  }
  return *entry;
}

void Entry::release_saved() {
  if (primitive != nullptr) std::exchange(primitive, nullptr)->~Primitive();
  std::ranges::destroy(saved());
  saved_count_ = 0;
}

void Entry::destroy(Entry* entry) {
  // Destroying an entry releases its inputs. They queue up here, so a long chain needs no recursion.
  constinit thread_local Entry* queue = nullptr;
  constinit thread_local bool destroying = false;
  entry->next_to_destroy_ = std::exchange(queue, entry);
  if (destroying) return;
  destroying = true;
  while (queue != nullptr) {
    Entry* const next = std::exchange(queue, queue->next_to_destroy_);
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
  std::vector<Entry*> entries = {value.impl().edge.entry.get()};
  std::unordered_set<const Entry*> met;
  for (size_t i = 0; i < entries.size(); ++i) {
    for (const Edge& edge : entries[i]->inputs()) {
      if (edge.entry && met.insert(edge.entry.get()).second) entries.push_back(edge.entry.get());
    }
  }
  std::ranges::stable_sort(entries, {}, &Entry::position);
  return entries;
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
    detail::Entry::create("leaf", {}, {this, 1}, 1, 0);
    impl_->base = {};  // a leaf's history starts with itself
    impl_->detached_at = 0;
  }
  impl_->requires_grad = wanted;
  detail::make_state(*this, "requires_grad_").keeps_grad = wanted;
  return *this;
}

Tensor Tensor::grad() const {
  const detail::GradState* state = detail::find_state(*this);
  return state != nullptr ? state->grad : Tensor();
}

void Tensor::set_grad(const Tensor& gradient) const {
  if (!gradient.defined()) {
    if (detail::GradState* state = detail::find_state(*this)) state->grad = Tensor();
    return;
  }
  require(gradient.shape() == shape() && gradient.dtype() == dtype(), "set_grad: a {} {} tensor got a {} {} gradient",
          dtype(), shape(), gradient.dtype(), gradient.shape());
  require(!detail::is_wrapped(gradient), "set_grad: a grad() cannot hold a tensor of a transform; detach() it");
  detail::make_state(*this, "set_grad").grad = gradient.detach();
}

void Tensor::retain_grad() const {
  require(requires_grad(), "retain_grad: the tensor does not require a gradient");
  detail::make_state(*this, "retain_grad").keeps_grad = true;
}

HookHandle Tensor::register_hook(Hook hook) const {
  auto& hooks = detail::make_state(*this, "register_hook").hooks;
  if (hooks.size() == hooks.capacity()) std::erase_if(hooks, [](const auto& other) { return !*other; });
  return HookHandle(hooks.emplace_back(std::make_shared<Hook>(std::move(hook))));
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
