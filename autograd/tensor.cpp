#include <backtape/autograd/entry.h>
#include <backtape/autograd/rule_audit.h>
#include <backtape/autograd/storage.h>
#include <backtape/autograd/wrapper.h>

#include <new>

namespace backtape {
namespace detail {
namespace {

constexpr std::size_t kHeaderBytes = pool::kAlignment;
static_assert(sizeof(Storage) <= kHeaderBytes);

/// The elements follow the header in one block.
[[gnu::always_inline]] inline Ref<Storage> make_storage(int64_t bytes) {
  const std::size_t block_bytes = kHeaderBytes + static_cast<std::size_t>(bytes);
  auto* storage = new (pool::allocate(block_bytes)) Storage;
  storage->id = next_storage_id();
  storage->block_bytes = block_bytes;
  return Ref(storage);
}

std::byte* elements_of(const Ref<Storage>& storage) {
  return reinterpret_cast<std::byte*>(storage.get()) + kHeaderBytes;
}

template <class... Args>
Tensor make_tensor(Args&&... arguments) {
  return Tensor(Ref(new (pool::allocate(sizeof(TensorImpl))) TensorImpl(std::forward<Args>(arguments)...)));
}

}  // namespace

std::uint64_t next_storage_id() {
  constexpr std::uint64_t kIdsPerClaim = std::uint64_t{1} << 32;
  static std::atomic<std::uint64_t> unclaimed = 0;
  std::uint64_t& last = context.last_storage_id;
  if (last % kIdsPerClaim == 0) last = unclaimed.fetch_add(kIdsPerClaim);
  return ++last;
}

void destroy(Counted* object, std::type_identity<StorageLifetime> /*type*/) {
  pool::destroy(static_cast<StorageLifetime*>(object));
}
void destroy(Counted* object, std::type_identity<TensorImpl> /*type*/) {
  pool::destroy(static_cast<TensorImpl*>(object));
}

void destroy(Counted* object, std::type_identity<Storage> /*type*/) {
  auto* const storage = static_cast<Storage*>(object);
  if (const Ref own(storage->lifetime.load(std::memory_order_relaxed)); own) own->has_ended = true;
  pool::destroy(storage, storage->block_bytes);
}

TensorImpl::TensorImpl(const Shape& sizes, const Shape& steps, DType type, Ref<Storage> memory, std::byte* first)
    : dtype(type), data(first), storage(std::move(memory)), shape(sizes), strides(steps) {
  measure();
}

TensorImpl::TensorImpl(DType type, Ref<Storage> memory, std::byte* first)
    : dtype(type), data(first), storage(std::move(memory)) {}

TensorImpl::TensorImpl(const TensorImpl& other)
    : Counted(),
      dtype(other.dtype),
      contiguous(other.contiguous),
      numel(other.numel),
      data(other.data),
      shape(other.shape),
      strides(other.strides) {}

Tensor allocate(const Shape& shape, const Shape& strides, DType type) {
  Ref<Storage> storage = make_storage(shape.numel() == 0 ? 0 : extent(shape, strides) * element_size(type));
  std::byte* const first = elements_of(storage);
  return make_tensor(shape, strides, type, std::move(storage), first);
}

Tensor allocate(const Shape& shape, DType type) {
  Ref<Storage> storage = make_storage(shape.numel() * element_size(type));
  std::byte* const first = elements_of(storage);
  return make_tensor(shape, contiguous_strides(shape), type, std::move(storage), first);
}

Tensor allocate_as(const Tensor& model, DType type) {
  Tensor result = make_tensor(model.impl());
  TensorImpl& impl = result.impl();
  impl.dtype = type;
  impl.storage = make_storage(impl.numel * element_size(type));
  impl.data = elements_of(impl.storage);
  return result;
}

Tensor borrow(void* data, const Shape& shape, const Shape& strides, DType type) {
  Ref<Storage> storage = make_storage(0);
  storage->borrowed = true;
  return make_tensor(shape, strides, type, std::move(storage), static_cast<std::byte*>(data));
}

Tensor alias(const Tensor& x) {
  Tensor result = make_tensor(x.impl());
  result.impl().storage = x.impl().storage;
  result.impl().sharded = x.impl().sharded;
  return result;
}

Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset) {
  const TensorImpl& impl = x.impl();
  std::byte* const first = impl.data + (impl.numel == 0 ? 0 : offset * element_size(impl.dtype));
  return make_tensor(shape, strides, impl.dtype, impl.storage, first);
}

Ref<StorageLifetime> lifetime_of(const Tensor& x) {
  std::atomic<StorageLifetime*>& lifetime = x.impl().storage->lifetime;
  if (lifetime.load() == nullptr) {
    Ref fresh(new (pool::allocate(sizeof(StorageLifetime))) StorageLifetime);
    if (StorageLifetime* none = nullptr; lifetime.compare_exchange_strong(none, fresh.get())) fresh.release();
  }
  return Ref<StorageLifetime>::share(lifetime.load());
}

void require_reaches_original(const Tensor& x) {
  const Ref<StorageLifetime>& original = x.impl().storage->original;
  require(!original || original->has_ended,
          "this {} tensor is a copy, where PyTorch would have a view, so the change would not reach the tensor that it "
          "came from. Change that one, as in w.copy_(values.reshape(w.shape())), or clone() this one",
          x.shape());
}

void begin_change(const Tensor& x) {
  require_reaches_original(x);
  if (is_transforming()) require_changeable(x);
  mark_changed(x);
}

}  // namespace detail

void Scalar::store(DType type, void* element) const {
  with_type(type, [&]<class T>() {
    if constexpr (std::same_as<T, std::uint8_t> || std::same_as<T, int64_t>) {
      const bool fits =
          type == kUInt8 ? real_ >= 0 && real_ < 256 : kind_ != kFloat32 || (real_ >= -0x1p63 && real_ < 0x1p63);
      require(fits, "the number {} does not fit {}", real_, type);
      *static_cast<T*>(element) = kind_ == kFloat32 ? static_cast<T>(real_) : static_cast<T>(integer_);
    } else {
      *static_cast<T*>(element) = static_cast<T>(real_);
    }
  });
}

void Tensor::set_data(const Tensor& values) const {
  require(is_leaf() && shape() == values.shape() && (is_floating(values.dtype()) || !impl_->edge.entry),
          "set_data: only a leaf's elements can be replaced, in its shape, and by floats if it has gradients");
  require(!detail::is_wrapped(*this) && !detail::is_wrapped(values),
          "set_data: a transform cannot follow it; use copy_");
  detail::require_changeable(*this);
  detail::mark_changed(*this);
  const detail::TensorImpl& source = values.impl();
  impl_->wrapper = {};
  impl_->dtype = source.dtype;
  impl_->contiguous = source.contiguous;
  impl_->data = source.data;
  impl_->storage = source.storage;
  impl_->strides = source.strides;
  if (impl_->edge.entry) impl_->edge.entry->outputs()[0].dtype = source.dtype;
}

Tensor Tensor::view(DType type) const {
  const int64_t size = element_size(type);
  require(
      dim() == 1 && is_contiguous() && nbytes() % size == 0 && reinterpret_cast<std::uintptr_t>(data_ptr()) % size == 0,
      "view: the bytes of this {} {} tensor are not aligned elements of {}", dtype(), shape(), type);
  return detail::make_tensor(Shape(nbytes() / size), Shape(1), type, impl_->storage, impl_->data);
}

void Tensor::note_read(Location where) const {
  detail::with_caller("reading values", where, [&] { detail::require_readable(*this); });
  if (detail::context.audit != nullptr) detail::context.audit->note_read(*this);
}

void* Tensor::data_to_change(Location where) const {
  note_read(where);
  detail::with_caller("writing values", where, [&] { detail::begin_change(*this); });
  return impl_->data;
}

void Tensor::outdate_captures() const noexcept {
  // An op's own variables, and those of a function that is being traced, are no globals.
  if (detail::context.op == nullptr && !detail::is_tracing()) ++impl_->reassignments;
}

void Tensor::fail_undefined() {
  fail("the tensor is undefined (was it never assigned, or is it a grad() that no backward pass has filled?)");
}

const void* Tensor::contiguous_data(DType type, Location where) const {
  const void* const first = data_ptr(where);
  require(dtype() == type, "span: the tensor holds {}, not {}", dtype(), type);
  require(is_contiguous(), "span: the tensor is not contiguous; call contiguous() first, or use to_vector");
  return first;
}

}  // namespace backtape
