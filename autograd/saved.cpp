#include <backtape/autograd/saved.h>

namespace backtape {

constinit thread_local detail::Keeper* detail::keeper = nullptr;

Saved::Saved(const Tensor& tensor)
    : storage_(tensor.impl().storage),
      data_(tensor.impl().data),
      layout_(2 * tensor.dim()),
      storage_id_(storage_->id),
      version_(storage_->version.load(std::memory_order_relaxed)),
      dtype_(tensor.dtype()) {
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    layout_[2 * axis] = tensor.shape()[axis];
    layout_[2 * axis + 1] = tensor.strides()[axis];
  }
  if (detail::keeper != nullptr) {
    kept_elsewhere_ = std::make_shared<std::function<Tensor()>>(detail::keeper->keep(*this));
    storage_ = {};
  }
  if (tensor.requires_grad()) history_ = tensor.impl().edge;
}

Tensor Saved::elements() const {
  if (!storage_) return kept_elsewhere_ ? (*kept_elsewhere_)() : Tensor();
  auto* const impl = new (pool::allocate(sizeof(detail::TensorImpl))) detail::TensorImpl(dtype_, storage_, data_);
  Tensor values{detail::Ref(impl)};
  for (size_t i = 0; i < layout_.size(); i += 2) {
    impl->shape.push_back(layout_[i]);
    impl->strides.push_back(layout_[i + 1]);
  }
  impl->measure();
  require(storage_->version.load(std::memory_order_relaxed) == version_,
          "a tensor of shape {} that it needs was changed in place after the forward pass (did an optimizer "
          "step come before backward?)",
          impl->shape);
  return values;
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
  values.impl().requires_grad = static_cast<bool>(edge.entry);
  values.impl().edge = std::move(edge);
  return values;
}

}  // namespace backtape
