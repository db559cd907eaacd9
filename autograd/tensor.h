#pragma once

#include <backtape/autograd/storage.h>

#include <functional>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <span>
#include <vector>

namespace backtape {

class Index;
class Operand;
class Registered;
class Tensor;

namespace detail {
void audit_read(const Tensor& x);
}

/// A number of any built-in type, which remembers whether it is a truth value, an integer or real.
class Scalar {
 public:
  template <Number T>
  Scalar(T value) : real_(static_cast<double>(value)), kind_(std::floating_point<T> ? kFloat32 : kInt64) {
    if constexpr (std::integral<T>) integer_ = static_cast<int64_t>(value);
    if constexpr (std::same_as<T, bool>) kind_ = kBool;
  }

  /// The type of a tensor made from it: bool, int64 or float32.
  DType dtype() const { return kind_; }
  double real() const { return real_; }
  /// Writes it as one element, and throws if it is outside the type's range.
  void store(DType type, void* element) const;

 private:
  double real_;
  int64_t integer_ = 0;
  DType kind_;
};

/// Sees a gradient during backward, and returns its replacement or an undefined Tensor to keep it.
using Hook = std::function<Tensor(const Tensor& gradient)>;

/// Takes a hook off its tensor again.
class HookHandle {
 public:
  explicit HookHandle(const std::shared_ptr<Hook>& hook) : hook_(hook) {}
  void remove() const;

 private:
  std::weak_ptr<Hook> hook_;
};

/// How `Tensor::backward` runs.
struct BackwardOptions {
  bool retain_graph = false;  ///< Keep the saved values, for another backward pass.
};

/// A handle to an N-dimensional array and its history. Copies share both; `clone` does not.
class Tensor {
 public:
  /// An undefined tensor.
  Tensor() = default;
  explicit Tensor(detail::Ref<detail::TensorImpl> impl) : impl_(std::move(impl)) {}
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  Tensor(const Registered&) = delete;  // keep the reference: `Tensor& total = add_buffer(...)`
  ~Tensor() = default;
  /// Assigning to a variable rebinds the handle.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  Tensor& operator=(const Registered&) & = delete;
  /// Assigning to a view, as in `x[0] = 1`, writes the elements.
  void operator=(const Operand& values) &&;  // NOLINT(misc-unconventional-assign-operator)

  /// Whether it has elements at all. Nearly everything else throws for an undefined tensor.
  bool defined() const { return static_cast<bool>(impl_); }
  /// The element type and the sizes.
  DType dtype() const { return impl().dtype; }
  const Shape& shape() const& { return impl().shape; }
  Shape shape() const&& { return impl().shape; }
  /// Steps between neighbours along each axis, in elements.
  const Shape& strides() const& { return impl().strides; }
  Shape strides() const&& { return impl().strides; }
  /// The number of axes, one axis's size, and the total in elements and in bytes.
  int64_t dim() const { return shape().size(); }
  int64_t size(Axis axis) const { return shape()[axis < 0 && axis >= -dim() ? Axis(axis + dim()) : axis]; }
  int64_t numel() const { return impl().numel; }
  int64_t nbytes() const { return numel() * element_size(dtype()); }
  /// Whether the elements lie in row-major order without gaps.
  bool is_contiguous() const { return impl().contiguous; }

  /// The only element.
  template <Number T = double>
  T item() const {
    require(numel() == 1, "item: the tensor has the shape {}, not one element", shape());
    note_read();
    return with_type(dtype(),
                     [this]<class Stored>() { return static_cast<T>(*reinterpret_cast<Stored*>(impl_->data)); });
  }
  /// The elements of a contiguous tensor of type T, without a copy. They live as long as the tensor,
  /// which must therefore have a name.
  template <Element T>
  void span() const&& = delete;
  template <Element T>
  std::span<const T> span() const& {
    return {static_cast<const T*>(contiguous_data(dtype_of<T>)), static_cast<std::size_t>(numel())};
  }
  /// As `span`, for writing. It counts as a change in place, which the tape does not record.
  template <Element T>
  void mutable_span() const&& = delete;
  template <Element T>
  std::span<T> mutable_span() const& {
    begin_change();
    return {static_cast<T*>(contiguous_data(dtype_of<T>)), static_cast<std::size_t>(numel())};
  }
  /// A copy of the elements in row-major order, converted to T.
  template <Element T>
  std::vector<T> to_vector() const {
    note_read();
    const Tensor values = detach().to(dtype_of<T>).contiguous();
    return {values.span<T>().begin(), values.span<T>().end()};
  }

  /// Whether ops on it are recorded.
  bool requires_grad() const { return impl().requires_grad; }
  /// Whether no recorded op made this tensor.
  bool is_leaf() const;
  /// Makes backward fill this leaf's `grad`, or stop doing so.
  Tensor requires_grad_(bool wanted = true) const;
  /// The gradients added up so far; undefined before the first.
  Tensor grad() const;
  /// Replaces `grad`; an undefined tensor clears it.
  void set_grad(const Tensor& gradient) const;
  /// Makes backward fill `grad` although this is no leaf.
  void retain_grad() const;
  /// Calls `hook` on this tensor's gradient in each backward pass.
  HookHandle register_hook(Hook hook) const;
  /// The same elements, without history.
  Tensor detach() const;
  /// Adds this one-element tensor's gradient to the `grad` of each leaf that it depends on.
  void backward(BackwardOptions options = {}, Location where = Location::current()) const;
  /// The same for any shape, given the gradient that arrives from above.
  void backward(const Tensor& upstream, BackwardOptions options = {}, Location where = Location::current()) const;

  // These call the free functions of the same names, in ops/views.h.
  Tensor reshape(const Shape& sizes, Location where = Location::current()) const;
  Tensor flatten(Axis first = 0, Axis last = -1, Location where = Location::current()) const;
  Tensor transpose(Axis a, Axis b, Location where = Location::current()) const;
  Tensor mT(Location where = Location::current()) const;
  Tensor permute(const Shape& axes, Location where = Location::current()) const;
  Tensor squeeze(Axis axis, Location where = Location::current()) const;
  Tensor unsqueeze(Axis axis, Location where = Location::current()) const;
  Tensor expand(const Shape& sizes, Location where = Location::current()) const;
  Tensor contiguous(Location where = Location::current()) const;
  Tensor clone(Location where = Location::current()) const;
  Tensor to(DType type, Location where = Location::current()) const;

  /// `x[1]`, `x[Slice(0, 8, 2)]`, `x[mask]`, `x[{Ellipsis, 0}]`: see ops/indexing.h.
  Tensor operator[](const Index& index) const&;
  Tensor operator[](std::initializer_list<Index> indices) const&;
  // A temporary hands its elements over, so that `x[rows][0] = 1` can tell that the change would be lost.
  Tensor operator[](const Index& index) &&;
  Tensor operator[](std::initializer_list<Index> indices) &&;

  // Changes in place, which return this tensor. `+=` and its kin are in ops/inplace.h.
  Tensor copy_(const Operand& values) const&;
  Tensor fill_(Scalar value, Location where = Location::current()) const&;
  Tensor zero_(Location where = Location::current()) const&;
  Tensor masked_fill_(const Tensor& mask, Scalar value, Location where = Location::current()) const&;
  // The same on a temporary, which refuse one that indexing by a tensor has copied.
  Tensor copy_(const Operand& values) const&&;
  Tensor fill_(Scalar value, Location where = Location::current()) const&&;
  Tensor zero_(Location where = Location::current()) const&&;
  Tensor masked_fill_(const Tensor& mask, Scalar value, Location where = Location::current()) const&&;

  /// For backtape's own use.
  detail::TensorImpl& impl() const {
    if (!impl_) [[unlikely]] {
      fail_undefined();
    }
    return *impl_.get();
  }
  /// Whether no other handle, view or saved value can reach these elements.
  bool is_sole_owner() const;
  /// Counts a change in place, so that backward refuses values that were saved before it.
  void mark_changed() const { impl().storage->version.fetch_add(1, std::memory_order_relaxed); }
  /// The same for a user's change, which is refused if it would miss the tensor that it is meant for.
  void begin_change() const;
  /// Notes that values leave the tape as plain numbers.
  void note_read() const {
    if (detail::context.audit != nullptr) [[unlikely]] {
      detail::audit_read(*this);
    }
  }

 private:
  friend class Input;
  [[noreturn]] static void fail_undefined();
  void* contiguous_data(DType type) const;

  detail::Ref<detail::TensorImpl> impl_;
};

/// A tensor in a module's keeping. It binds to a `Tensor&`, but not to a copy, which could go stale.
class Registered : public Tensor {
 public:
  Registered() = default;
  Registered(const Registered&) = delete;
  using Tensor::operator=;
};

/// An op's first argument. Any Tensor converts to it for free, and notes the caller's file and line.
class Input : public Tensor {
 public:
  Input(const Tensor& tensor, Location caller = Location::current())
      : Tensor(detail::Ref<detail::TensorImpl>(tensor.impl_.get())), where(caller) {}
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  ~Input() { impl_.release(); }  // it only borrows the caller's reference

  const Location where;
};

/// An argument that may be a Tensor or a number.
class Operand {
 public:
  Operand(const Tensor& value, Location caller = Location::current()) : tensor(&value), where(caller) {}
  Operand(const Input& value) : tensor(&value), where(value.where) {}
  Operand(Scalar value, Location caller = Location::current()) : number(value), where(caller) {}
  template <Number T>
  Operand(T value, Location caller = Location::current()) : number(value), where(caller) {}
  Operand(const Operand&) = delete;
  Operand& operator=(const Operand&) = delete;

  const Tensor* const tensor = nullptr;  // null for a number
  const Scalar number = 0;
  const Location where;
};

/// The elements in nested brackets, with the middle of long axes left out.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

namespace detail {

/// A tensor with unset elements.
Tensor allocate(const Shape& shape, const Shape& strides, DType type);
Tensor allocate(const Shape& shape, DType type);
/// The same, in the layout of a gapless tensor.
Tensor allocate_as(const Tensor& model, DType type);

/// A tensor on memory that the caller owns.
Tensor borrow(void* data, const Shape& shape, const Shape& strides, DType type);

/// Other elements of x's storage, starting `offset` elements from x's first, with no tie to x's history.
Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset = 0);

/// Notes that `copy` is a view of x in PyTorch, so that a change to it is refused for as long as it could be missed.
void stand_in_for_view(const Tensor& copy, const Tensor& x);

/// Puts other elements under a leaf, for every handle to it.
void replace_data(const Tensor& leaf, const Tensor& values);

inline bool is_dense(const Tensor& x) { return x.is_contiguous() || is_dense(x.shape(), x.strides()); }

/// The first element, whatever the layout.
template <class T = std::byte>
T* data(const Tensor& x) {
  return reinterpret_cast<T*>(x.impl().data);
}

}  // namespace detail
}  // namespace backtape

template <>
struct fmt::formatter<backtape::Tensor> : backtape::detail::ToStringFormatter {};
