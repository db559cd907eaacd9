#pragma once

// What each thread knows about the code that it is running: the grad mode and the current op.

#include <cstdint>
#include <functional>
#include <source_location>
#include <string>
#include <utility>
#include <vector>

namespace backtape {

class Tensor;

/// A place in the user's source.
using Location = std::source_location;

/// "file.cpp:12", or nothing for an unknown place.
std::string to_string(const Location& where);

class OpScope;

namespace detail {

class Entry;
class Keeper;
class RuleAudit;
class Shard;

/// Sees each op that its thread runs while it lives. Observers nest.
class Observer {
 public:
  Observer();
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer();

  virtual void begin(const OpScope& /*op*/) {}
  /// An op's result or, in backward, the gradient for one of its inputs.
  virtual void produced(const Tensor& /*value*/) {}
  virtual void end(const OpScope& /*op*/) noexcept {}

  Observer* const outer;
};

struct Context {
  bool grad_enabled = true;
  const OpScope* op = nullptr;  // the outermost one
  Observer* observer = nullptr;
  Entry* running_entry = nullptr;       // whose backward rule runs
  const Keeper* recomputing = nullptr;  // set while a checkpoint runs its function again
  /// Work to do once `backward()` has filled every `grad`. Null in any other sweep.
  std::vector<std::function<void()>>* after_backward = nullptr;
  Location layer_caller;  // the user's line, while a built-in layer runs
  std::uint64_t tape_position = 0;
  RuleAudit* audit = nullptr;  // set while a user's rule is being recorded
  Shard* shard = nullptr;      // set while several processes divide each batch
};

extern constinit thread_local Context context;

/// Gives a variable another value until the end of the scope.
template <class T>
class [[nodiscard]] Override {
 public:
  Override(T& variable, std::type_identity_t<T> value)
      : variable_(variable), old_(std::exchange(variable, std::move(value))) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = std::move(old_); }

 private:
  T& variable_;
  T old_;
};

void notify_produced(const Tensor& value);

}  // namespace detail

/// Whether ops on this thread are recorded.
inline bool is_grad_enabled() { return detail::context.grad_enabled; }

/// Turns recording on or off for this thread until the end of the scope.
class [[nodiscard]] GradModeGuard {
 public:
  explicit GradModeGuard(bool enabled) : mode_(detail::context.grad_enabled, enabled) {}

 private:
  detail::Override<bool> mode_;
};

/// Turns recording off for this thread until the end of the scope.
class [[nodiscard]] NoGradGuard : GradModeGuard {
 public:
  NoGradGuard() : GradModeGuard(false) {}
};

/// Names the running op and its caller for errors, the tape and the profiler. The outermost scope counts.
class [[nodiscard]] OpScope {
 public:
  OpScope(const char* op_name, Location caller, bool in_backward = false)
      : name(op_name),
        where(detail::context.layer_caller.line() == 0 ? caller : detail::context.layer_caller),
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
