#include <backtape/autograd/saved.h>

namespace backtape {

constinit thread_local detail::Keeper* detail::keeper = nullptr;

Saved::Saved(const Tensor& tensor)
    : elements_(tensor.detach()),
      history_(tensor.requires_grad() ? tensor.impl().edge : detail::Edge()),
      storage_id_(tensor.impl().storage->id),
      version_(tensor.impl().storage->version.load(std::memory_order_relaxed)) {
  if (detail::keeper == nullptr) return;
  Saved plain;
  plain.elements_ = std::exchange(elements_, Tensor());
  plain.version_ = version_;
  kept_elsewhere_ = std::make_shared<std::function<Tensor()>>(detail::keeper->keep(std::move(plain)));
}

Tensor Saved::elements() const {
  if (kept_elsewhere_) return (*kept_elsewhere_)();
  if (!elements_.defined()) return {};
  require(elements_.impl().storage->version.load(std::memory_order_relaxed) == version_,
          "a tensor of shape {} that it needs was changed in place after the forward pass (did an optimizer "
          "step come before backward?)",
          elements_.shape());
  return elements_;
}

Tensor Saved::operator*() const {
  Tensor values = elements();
  if (!is_grad_enabled() || !values.defined()) return values;

  // A result is saved before its entry exists, and must not own that entry. It is tied to it here.
  detail::Edge edge = history_;
  if (detail::Entry* running = detail::context.running_entry; running != nullptr && !edge.entry) {
    for (std::uint32_t i = 0; i < running->outputs().size(); ++i) {
      const detail::Output& output = running->outputs()[i];
      if (output.storage_id == storage_id_ && output.shape == values.shape()) {
        edge = {detail::Ref<detail::Entry>::share(running), i};
      }
    }
  }
  Tensor result = values.detach();
  result.impl().requires_grad = static_cast<bool>(edge.entry);
  result.impl().edge = std::move(edge);
  return result;
}

}  // namespace backtape
