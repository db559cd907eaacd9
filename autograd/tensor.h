#pragma once

#include <backtape/autograd/context.h>
#include <backtape/autograd/detail/tensor_impl.h>

#include <functional>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>
#include <typeinfo>
#include <vector>

namespace backtape {

class Index;
class Indexed;
class Operand;
class Registered;
class Tensor;
class ViewIndex;

// What the methods take and give.
template <class T>
class PerAxis;
enum class PadMode : std::uint8_t;
enum class ScatterReduction : std::uint8_t;
struct AttentionOptions;
struct BatchNormStep;
struct ConvOptions;
struct ConvTransposeOptions;
struct InterpolateOptions;
struct PoolOptions;
struct ScatterOptions;
struct SearchOptions;
struct ValuesAndIndices;
struct VarianceOptions;

using Tensors = std::vector<Tensor>;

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

/// Takes a hook off its tensor or module again.
class HookHandle {
 public:
  template <class Function>
  explicit HookHandle(const std::shared_ptr<Function>& hook)
      : hook_(hook), clear_([](void* function) { *static_cast<Function*>(function) = nullptr; }) {}
  void remove() const;

 private:
  std::weak_ptr<void> hook_;
  void (*clear_)(void* function);
};

/// How `Tensor::backward` runs.
struct BackwardOptions {
  bool retain_graph = false;  ///< Keep the saved values, for another backward pass.
};

/// The first of several sizes or axes that are written without braces. It notes the caller's line.
struct FirstSize {
  template <std::convertible_to<Integer> T>
  FirstSize(T size, Location caller = Location::current()) : value(Integer(size)), where(caller) {}

  int64_t value;
  Location where;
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
  Tensor& operator=(const Tensor& other) & {  // NOLINT(bugprone-unhandled-self-assignment)
    note_assignment();
    impl_ = other.impl_;
    return *this;
  }
  Tensor& operator=(Tensor&& other) & noexcept {
    note_assignment(), other.note_assignment();
    impl_ = std::move(other.impl_);
    return *this;
  }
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

  /// The same for all copies of this handle, and for no other tensor while it lives.
  const void* id() const { return &impl(); }

  /// The only element.
  template <Number T = double>
  T item(Location where = Location::current()) const {
    require(numel() == 1, "item: the tensor has the shape {}, not one element", shape());
    return with_type(dtype(), [first = data_ptr(where)]<class Stored>() {
      return static_cast<T>(*reinterpret_cast<const Stored*>(first));
    });
  }
  /// The elements of a contiguous tensor of type T, without a copy. They live as long as the tensor,
  /// which must therefore have a name.
  template <Element T>
  void span() const&& = delete;
  template <Element T>
  std::span<const T> span(Location where = Location::current()) const& {
    return {static_cast<const T*>(contiguous_data(dtype_of<T>, where)), static_cast<std::size_t>(numel())};
  }
  /// As `span`, for writing. It counts as a change in place, which the tape does not record.
  template <Element T>
  void mutable_span() const&& = delete;
  template <Element T>
  std::span<T> mutable_span(Location where = Location::current()) const& {
    return {mutable_data_ptr<T>(where), span<T>(where).size()};
  }
  /// The first element, in any layout, as a T that nothing checks. The second counts as a change in place.
  template <class T = std::byte>
  const T* data_ptr(Location where = Location::current()) const {
    if (impl().wrapper || detail::context.audit != nullptr || is_transforming()) [[unlikely]] {
      note_read(where);
    }
    return reinterpret_cast<const T*>(impl_->data);
  }
  template <class T = std::byte>
  T* mutable_data_ptr(Location where = Location::current()) const {
    return static_cast<T*>(data_to_change(where));
  }
  /// A copy of the elements in row-major order, converted to T.
  template <Element T>
  std::vector<T> to_vector(Location where = Location::current()) const {
    note_read(where);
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
  Tensor grad(Location where = Location::current()) const;
  /// Replaces `grad`; an undefined tensor clears it.
  void set_grad(const Tensor& gradient, Location where = Location::current()) const;
  /// Makes backward fill `grad` although this is no leaf.
  void retain_grad(Location where = Location::current()) const;
  /// Calls `hook` on this tensor's gradient in each backward pass.
  HookHandle register_hook(Hook hook, Location where = Location::current()) const;
  /// The same elements, without history or tangent.
  Tensor detach() const;
  /// Puts the elements of `values`, in any type, under every handle to this leaf.
  void set_data(const Tensor& values) const;
  /// A T that lives as long as this leaf, and is made on first use. Null if it has never required a gradient.
  template <class T>
  T* attachment() const {
    return static_cast<T*>(attachment(typeid(T), []() -> std::shared_ptr<void> { return std::make_shared<T>(); }));
  }
  /// Adds this one-element tensor's gradient to the `grad` of each leaf that it depends on.
  void backward(BackwardOptions options = {}, Location where = Location::current()) const;
  /// The same for any shape, given the gradient that arrives from above.
  void backward(const Tensor& upstream, BackwardOptions options = {}, Location where = Location::current()) const;

  // Each op whose first argument is a tensor is also a method.
#define BACKTAPE_OR(value) = value  // NOLINT(bugprone-macro-parentheses)
#define BACKTAPE_BEFORE_A_COMMA(...) __VA_ARGS__ __VA_OPT__(, )
#define BACKTAPE_METHOD(Result, name, parameters, names) \
  Result name(BACKTAPE_BEFORE_A_COMMA parameters Location caller = Location::current()) const;
#include <backtape/autograd/ops/methods.inc>

  /// The last two axes swapped, and the same for at most two axes.
  Tensor mT(Location caller = Location::current()) const;
  Tensor t(Location caller = Location::current()) const;
  /// These have PyTorch's order of arguments, or its names for the functions of `linalg`.
  Tensor where(const Tensor& condition, const Operand& other) const;
  Tensor polygamma(Integer n, Location caller = Location::current()) const;
  Tensor inverse(Location caller = Location::current()) const;
  Tensor det(Location caller = Location::current()) const;
  Tensor cholesky(Location caller = Location::current()) const;
  Tensor matrix_exp(Location caller = Location::current()) const;
  /// The same as `reshape`, since weights and images are often not row-major.
  Tensor view(const Shape& sizes, Location caller = Location::current()) const { return reshape(sizes, caller); }

  // `x.reshape(2, -1)` for `x.reshape({2, -1})`.
#define BACKTAPE_WITHOUT_BRACES(name)                               \
  template <std::integral Second, std::integral... Rest>            \
  Tensor name(FirstSize first, Second second, Rest... rest) const { \
    return name(Shape(first.value, second, rest...), first.where);  \
  }
  BACKTAPE_WITHOUT_BRACES(reshape)
  BACKTAPE_WITHOUT_BRACES(view)
  BACKTAPE_WITHOUT_BRACES(permute)
  BACKTAPE_WITHOUT_BRACES(expand)
  BACKTAPE_WITHOUT_BRACES(flip)
  BACKTAPE_WITHOUT_BRACES(repeat)
  BACKTAPE_WITHOUT_BRACES(tile)
#undef BACKTAPE_WITHOUT_BRACES

  /// The bytes of a contiguous vector, as one of another type, without a copy or a history.
  Tensor view(DType type) const;

  /// `x[1]`, `x[Slice(0, 8, 2)]`, `x[mask]`, `x[{Ellipsis, 0}]`: see ops/indexing.h.
  Tensor operator[](const ViewIndex& index) const&;
  Tensor operator[](std::initializer_list<ViewIndex> indices) const&;
  // As templates, these are chosen only if some index is a tensor.
  template <class = void>
  Indexed operator[](const Index& index) const&;
  template <class = void>
  Indexed operator[](std::initializer_list<Index> indices) const&;
  // A temporary hands its elements over, so that `x[rows][0] = 1` can tell that the change would be lost.
  Tensor operator[](const ViewIndex& index) &&;
  Tensor operator[](std::initializer_list<ViewIndex> indices) &&;
  template <class = void>
  Indexed operator[](const Index& index) &&;
  template <class = void>
  Indexed operator[](std::initializer_list<Index> indices) &&;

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

 private:
  friend class Input;
  [[noreturn]] static void fail_undefined();
  void note_read(Location where) const;
  const void* contiguous_data(DType type, Location where) const;
  void* data_to_change(Location where) const;
  /// A compiled function that read this tensor from a global or a member must learn that the variable has changed.
  void note_assignment() const noexcept {
    if (impl_ && impl_->captures.load(std::memory_order_relaxed) != 0) [[unlikely]] {
      outdate_captures();
    }
  }
  void outdate_captures() const noexcept;
  void* attachment(const std::type_info& type, std::shared_ptr<void> (*make)()) const;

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

/// An Input whose memory may become the result's, if it is a temporary that nothing else holds.
class DonatableInput : public Input {
 public:
  DonatableInput(const Tensor& tensor, Location caller = Location::current()) : Input(tensor, caller) {}
  DonatableInput(const Input& input) : Input(input, input.where) {}
  DonatableInput(Tensor&& tensor, Location caller = Location::current()) : Input(tensor, caller), temporary(&tensor) {}

  Tensor* const temporary = nullptr;
};

/// An argument that may be a Tensor or a number. A temporary is donatable.
class Operand {
 public:
  Operand(const Tensor& value, Location caller = Location::current()) : tensor(&value), where(caller) {}
  Operand(Tensor&& value, Location caller = Location::current()) : tensor(&value), temporary(&value), where(caller) {}
  Operand(const Input& value) : tensor(&value), where(value.where) {}
  Operand(Scalar value, Location caller = Location::current()) : number(value), where(caller) {}
  template <Number T>
  Operand(T value, Location caller = Location::current()) : number(value), where(caller) {}
  Operand(const Operand&) = delete;
  Operand& operator=(const Operand&) = delete;

  const Tensor* const tensor = nullptr;  // null for a number
  Tensor* const temporary = nullptr;
  const Scalar number = 0;
  const Location where;
};

/// The elements in nested brackets, with the middle of long axes left out.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

}  // namespace backtape

template <std::derived_from<backtape::Tensor> T>
struct fmt::formatter<T> : backtape::detail::ToStringFormatter {};
