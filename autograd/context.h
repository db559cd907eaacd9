#pragma once

// The calling thread's modes, and the op that it is running.

#include <backtape/autograd/detail/context.h>

#include <string>

namespace backtape {

/// A place in the user's source.
using Location = std::source_location;

/// "file.cpp:12", or nothing for an unknown place.
std::string to_string(const Location& where);

/// Whether ops on this thread are recorded.
inline bool is_grad_enabled() { return detail::context.grad_enabled; }

/// Whether this thread is inside a transform: `jvp`, `vmap` or `compile`. A shortcut that depends on values should then
/// be left out.
inline bool is_transforming() { return detail::context.transform != nullptr; }

/// Whether a `checkpoint` is running its function for the second time, which should then change no state.
inline bool is_recomputing() { return detail::context.recomputing; }

/// For a hook: whether it is `backward()` that runs it, and not `grad`.
inline bool is_filling_grads() { return detail::context.after_backward != nullptr; }

/// Turns recording, and the tangents of any `jvp` around it, on or off for this thread until the end of the scope.
class [[nodiscard]] GradModeGuard {
 public:
  explicit GradModeGuard(bool enabled)
      : mode_(detail::context.grad_enabled, enabled),
        paused_(detail::context.paused, enabled ? nullptr : detail::context.transform) {}

 private:
  detail::Override<bool> mode_;
  detail::Override<const detail::Transform*> paused_;
};

/// Turns them off.
class [[nodiscard]] NoGradGuard : GradModeGuard {
 public:
  NoGradGuard() : GradModeGuard(false) {}
};

/// Until the end of the scope, ops name `caller` as the line that called them. An unknown place undoes that.
class [[nodiscard]] CallerGuard {
 public:
  explicit CallerGuard(Location caller) : caller_(detail::context.caller, caller) {}

 private:
  detail::Override<Location> caller_;
};

/// Names the running op and its caller for errors, the tape and the profiler. The outermost scope counts.
class [[nodiscard]] OpScope {
 public:
  OpScope(const char* op_name, Location caller, bool in_backward = false)
      : name(op_name),
        where(detail::context.caller.line() == 0 ? caller : detail::context.caller),
        backward(in_backward) {
    if (detail::context.op != nullptr) return;
    if (detail::context.observer != nullptr) notify_begin();
#pragma GCC diagnostic push
#if __GNUC__ >= 12
#pragma GCC diagnostic ignored "-Wdangling-pointer"  // GCC cannot see that the destructor takes it back
#endif
    detail::context.op = this;
#pragma GCC diagnostic pop
  }
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;
  ~OpScope() {
    if (detail::context.op != this) return;
    detail::context.op = nullptr;
    if (detail::context.observer != nullptr) notify_end();
  }

  /// Whether the op was called by the user, not by another op.
  bool is_outermost() const { return detail::context.op == this; }

  const char* const name;
  const Location where;
  const bool backward;

 private:
  void notify_begin() const;
  void notify_end() const noexcept;
};

}  // namespace backtape
