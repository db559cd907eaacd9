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
  Tensor value;
  Tensor tangent;  // in forward mode
};

/// Make it with std::make_shared, and call the function within a Transform::Scope.
class Transform : public std::enable_shared_from_this<Transform> {
 public:
  class [[nodiscard]] Scope {
   public:
    explicit Scope(Transform& transform) : running_(context.transform, &transform), transform_(transform) {}
    ~Scope() { transform_.thread_ = nullptr; }

   private:
    Override<Transform*> running_;
    Transform& transform_;
  };

  virtual ~Transform() = default;

  /// The primitive's values, where some of the inputs are this transform's. It runs outside of the transform.
  virtual Values apply(const Primitive& op, Inputs inputs) const = 0;

  /// A tensor that looks like `value`, with no history.
  Tensor wrap(Tensor value, Tensor tangent = {}) const;
  /// What x wraps, or null if x is not this transform's.
  const Wrapper* unwrap(const Tensor& x) const;

  /// Whether its function is running on this thread, outside its own rules.
  bool is_running() const;
  bool is_paused() const { return shows_values && context.paused != nullptr && number_ <= context.paused->number_; }
  bool is_on_another_thread() const { return thread_ != nullptr && thread_ != &context; }

  const char* const name;
  /// Whether a wrapper is its value plus a derivative. Then it can be read, a NoGradGuard pauses the transform, and
  /// afterwards it is that value alone. Other wrappers throw when they are read or have escaped.
  const bool shows_values;
  Transform* const outer = context.transform;

 protected:
  Transform(const char* transform_name, bool are_values_shown) : name(transform_name), shows_values(are_values_shown) {}

 private:
  static inline std::atomic<std::uint64_t> count = 0;
  std::uint64_t number_ = ++count;                 // above those of the transforms around it
  std::atomic<const Context*> thread_ = &context;  // null once it has ended
};

template <std::size_t kCount>
bool any_wrapper(std::span<const Tensor* const, kCount> inputs) {
  bool found = false;
  for (const Tensor* x : inputs) found |= x->defined() && x->impl().wrapper;
  return found;
}

/// Whether a transform follows the ops on x.
bool is_wrapped(const Tensor& x);
/// Whether a transform or the tape does.
inline bool is_tracked(const Tensor& x) { return x.defined() && (x.requires_grad() || is_wrapped(x)); }

/// Throws if x has no values of its own to read.
void require_readable(const Tensor& x);

/// x without history. Unlike `detach`, it keeps tangents.
Tensor without_history(const Tensor& x);

/// `dispatch` while a transform runs, or on a wrapper.
Values intercept(const Primitive& op, Inputs inputs);

}  // namespace backtape::detail
