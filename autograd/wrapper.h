#pragma once

// A transform calls a function on tensors that wrap others, such as a value with its tangent. It gets each primitive
// on such tensors, and answers with ops on what they wrap. Those reach the next transform out, so transforms nest.
//
// The tape records at every level. Within the function, `grad` follows the wrappers' entries; outside it, backward
// follows those of the values that they wrapped.

#include <backtape/autograd/primitive.h>

namespace backtape::detail {

struct Wrapper : Counted {
  std::shared_ptr<const Transform> transform;
  Tensor value;               // under vmap, that of all examples; none in a trace
  Tensor tangent;             // in forward mode
  std::uint32_t id = 0;       // in a trace, its place in the program
  std::uint32_t version = 0;  // and its storage's version at the time
};

/// Make it with std::make_shared, and call the function within a Transform::Scope.
class Transform : public std::enable_shared_from_this<Transform> {
 public:
  enum class Type : std::uint8_t {
    /// A wrapper is its value plus a derivative. It can be read, a NoGradGuard pauses the transform, and afterwards it
    /// is that value alone. All other wrappers throw when they are read or have escaped.
    Forward,
    /// A batch of tangents or gradients, within a function that still counts as called once.
    Directions,
    /// With these two the function stands for many calls, and so may change nothing outside itself.
    Examples,
    Trace
  };

  class [[nodiscard]] Scope {
   public:
    explicit Scope(Transform& transform) : running_(context.transform, &transform), transform_(transform) {}
    ~Scope() { transform_.thread_ = nullptr; }

   private:
    Override<Transform*> running_;
    Transform& transform_;
  };

  virtual ~Transform() = default;

  /// Whether it takes the ops on x.
  virtual bool follows(const Tensor& x) { return unwrap(x) != nullptr; }
  /// The values of a primitive that it takes, or none if it wants the composition. It runs outside of the transform.
  virtual Values apply(const Primitive& op, Inputs inputs) = 0;
  /// The same for any other.
  virtual Values pass_on(const Primitive& op, Inputs inputs) { return op.dispatch(inputs); }

  /// A tensor with no history that looks like `appearance`.
  Tensor wrap(Tensor appearance, Tensor value, Tensor tangent = {}) const;
  /// What x wraps, or null if x is not this transform's.
  const Wrapper* unwrap(const Tensor& x) const {
    const Wrapper* const wrapper = x.defined() ? x.impl().wrapper.get() : nullptr;
    return wrapper != nullptr && wrapper->transform.get() == this ? wrapper : nullptr;
  }

  bool shows_values() const { return type == Type::Forward; }
  bool isolates() const { return type >= Type::Examples; }
  /// Whether this thread made x's memory after the transform.
  bool made(const Tensor& x) const {
    return x.impl().storage->id > birth_ && x.impl().storage->id <= context.last_storage_id;
  }
  /// Whether each of the calls that it stands for would draw other numbers.
  bool varies(Generator* generator) const;

  /// Whether its function is running on this thread, outside its own rules.
  bool is_running() const;
  bool is_paused() const { return shows_values() && context.paused != nullptr && birth_ <= context.paused->birth_; }
  bool is_on_another_thread() const { return thread_ != nullptr && thread_ != &context; }

  const char* const name;
  const Type type;
  const Location where;
  Transform* const outer = context.transform;

 protected:
  Transform(const char* transform_name, Type of_type, Location caller);

 private:
  std::uint64_t birth_;                            // a storage id
  std::atomic<const Context*> thread_ = &context;  // null once it has ended
};

template <std::size_t kCount>
bool any_wrapper(std::span<const Tensor* const, kCount> inputs) {
  bool found = false;
  for (const Tensor* x : inputs) found |= x->defined() && x->impl().wrapper;
  return found;
}

/// Whether any running transform is a trace.
bool is_tracing();
/// Whether one is for export. An op should then take steps that serve any size.
bool is_exporting();

/// Whether x has a tangent.
bool has_tangent(const Tensor& x);
/// Whether x has a derivative in either mode.
inline bool is_tracked(const Tensor& x) { return x.defined() && (x.requires_grad() || has_tangent(x)); }
/// Whether x stands for many tensors: the examples of a batch, or the inputs of later calls.
bool is_hidden(const Tensor& x);
/// Whether it is of the first sort.
bool is_batched(const Tensor& x);
/// Whether a transform follows the ops on x.
inline bool is_wrapped(const Tensor& x) { return has_tangent(x) || is_hidden(x); }

/// A message as `fail` would give it.
std::string with_op_and_line(std::string message);

class UnreadableError : public Error {
 public:
  using Error::Error;
};

/// Throws that if x has no values of its own to read.
void require_readable(const Tensor& x);
/// Throws if x is from outside a transform that isolates its function, or that hides the values to be written.
void require_changeable(const Tensor& x, const Tensor& values = {});
/// Throws inside any such transform.
void refuse_if_isolated(const char* what, Location where, const char* advice);

/// Names errors as an OpScope does, without counting as an op.
void with_caller(const char* name, Location where, const auto& checks) {
  const Override unobserved(context.observer, nullptr);
  const OpScope scope(name, where);
  checks();
}

/// The wrapper for a saved x. A trace adds one to a tensor from outside, so as to know it again.
Ref<Wrapper> wrapper_for_later(const Tensor& x);

/// x without history. Unlike `detach`, it keeps tangents.
Tensor without_history(const Tensor& x);
/// A handle of its own to take gradients by, which continues x's history if there is one to record.
Tensor differentiable_stand_in(const Tensor& x);

/// `dispatch` while a transform runs, or on a wrapper.
Values intercept(const Primitive& op, Inputs inputs);

}  // namespace backtape::detail
