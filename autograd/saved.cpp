#include <backtape/autograd/entry.h>
#include <backtape/autograd/rule_audit.h>
#include <backtape/autograd/saved.h>
#include <backtape/autograd/wrapper.h>

namespace backtape {

using namespace detail;

Saved::Saved(const Tensor& tensor)
    : storage_(tensor.impl().storage),
      data_(tensor.impl().data),
      storage_id_(storage_->id),
      detached_at_(tensor.impl().detached_at),
      version_(storage_->version.load(std::memory_order_relaxed)),
      dtype_(tensor.dtype()),
      sharded_(tensor.impl().sharded) {
  if (tensor.dim() > 0) layout_.resize(2 * tensor.dim());
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    layout_[2 * axis] = tensor.shape()[axis];
    layout_[2 * axis + 1] = tensor.strides()[axis];
  }
  if (context.saved_tensor_hooks != nullptr) pack();
  if (tensor.requires_grad()) history_ = tensor.impl().edge;
  if (tensor.impl().wrapper || is_transforming()) wrapper_ = wrapper_for_later(tensor);
}

[[gnu::cold]] void Saved::pack() {
  unpack_ = std::make_shared<std::function<Tensor()>>(context.saved_tensor_hooks->pack(*this));
  storage_ = {};
}

Tensor Saved::elements() const {
  if (unpack_) {
    const Override unaudited(context.audit, nullptr);
    return (*unpack_)();
  }
  if (!storage_) return {};
  pool::prefetch_before(storage_.get(), 2 * pool::kAlignment);  // the saved numbers of a long tape
  auto* const impl = new (pool::allocate(sizeof(TensorImpl))) TensorImpl(dtype_, storage_, data_);
  Tensor values{Ref(impl)};
  for (size_t i = 0; i < layout_.size(); i += 2) {
    impl->shape.push_back(layout_[i]);
    impl->strides.push_back(layout_[i + 1]);
  }
  impl->measure();
  impl->sharded = sharded_;
  require(storage_->version.load(std::memory_order_relaxed) == version_,
          "a tensor of shape {} that it needs was changed in place after the forward pass (did an optimizer "
          "step come before backward?)",
          impl->shape);
  return values;
}

Tensor Saved::operator*() const {
  Tensor values = elements();
  if (!values.defined()) return values;
  TensorImpl& impl = values.impl();
  if (wrapper_) impl.wrapper = wrapper_;
  if (is_grad_enabled() && history_.entry) impl.set_history(history_);
  impl.detached_at = history_.entry ? 0 : detached_at_;
  if (context.audit != nullptr)
    context.audit->note_saved(values, {storage_id_, data_, values.shape(), values.strides()});
  return values;
}

}  // namespace backtape
