#include <backtape/autograd/saved.h>
#include <backtape/autograd/user_ops.h>

namespace backtape {

constinit thread_local detail::Keeper* detail::keeper = nullptr;

Saved::Saved(const Tensor& tensor)
    : storage_(tensor.impl().storage),
      data_(tensor.impl().data),
      layout_(2 * tensor.dim()),
      storage_id_(storage_->id),
      detached_at_(tensor.impl().detached_at),
      version_(storage_->version.load(std::memory_order_relaxed)),
      dtype_(tensor.dtype()),
      partial_(tensor.impl().partial) {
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
  if (kept_elsewhere_) {
    const detail::Override unaudited(detail::context.audit, nullptr);
    return (*kept_elsewhere_)();
  }
  if (!storage_) return {};
  auto* const impl = new (pool::allocate(sizeof(detail::TensorImpl))) detail::TensorImpl(dtype_, storage_, data_);
  Tensor values{detail::Ref(impl)};
  for (size_t i = 0; i < layout_.size(); i += 2) {
    impl->shape.push_back(layout_[i]);
    impl->strides.push_back(layout_[i + 1]);
  }
  impl->measure();
  impl->partial = partial_;
  require(storage_->version.load(std::memory_order_relaxed) == version_,
          "a tensor of shape {} that it needs was changed in place after the forward pass (did an optimizer "
          "step come before backward?)",
          impl->shape);
  return values;
}

Tensor Saved::operator*() const {
  Tensor values = elements();
  if (!values.defined()) return values;
  detail::RuleAudit* const audit = detail::context.audit;
  if (!is_grad_enabled()) {
    if (audit != nullptr) audit->lose_inputs();
    return values;
  }

  // A result is saved before its entry exists, and must not own that entry. It is tied to it here.
  detail::Edge edge = history_;
  if (detail::Entry* running = detail::context.running_entry; running != nullptr && is_floating(dtype_)) {
    for (std::uint32_t i = 0; !edge.entry && i < running->outputs().size(); ++i) {
      const detail::Output& output = running->outputs()[i];
      if (output.storage_id == storage_id_ && output.shape == values.shape() &&
          (output.layout == 0 || output.layout == detail::layout_hash(data_, values.strides()))) {
        edge = {detail::Ref<detail::Entry>::share(running), i};
      }
    }
  }
  values.impl().requires_grad = static_cast<bool>(edge.entry);
  values.impl().detached_at = edge.entry ? 0 : detached_at_;
  values.impl().edge = std::move(edge);
  if (audit != nullptr) audit->note_saved(values, storage_id_);
  return values;
}

}  // namespace backtape
