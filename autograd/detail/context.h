#pragma once

// What each thread knows about the code that it is running.

#include <cstdint>
#include <functional>
#include <source_location>
#include <utility>
#include <vector>

namespace backtape {

class BatchShard;
class OpScope;
class Tensor;

namespace detail {

class RuleAudit;
class SavedTensorHooks;
class Transform;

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
  /// Whether it looks for faults, so that compiled functions should check themselves and run op by op.
  virtual bool is_debugging() const { return false; }

  Observer* const outer;
};

/// Shows a value to every observer.
void notify_produced(const Tensor& value);

struct Context {
  bool grad_enabled = true;
  bool recomputing = false;           // a checkpoint runs its function again
  Transform* transform = nullptr;     // the innermost that is running
  const Transform* paused = nullptr;  // a NoGradGuard has stopped the tangents of this one, and of those around it
  const OpScope* op = nullptr;        // the outermost
  std::source_location caller;        // set by a CallerGuard
  Observer* observer = nullptr;
  RuleAudit* audit = nullptr;  // set while a user's rule is being differentiated
  SavedTensorHooks* saved_tensor_hooks = nullptr;
  BatchShard* shard = nullptr;  // set while several processes divide each batch
  /// Work to do once `backward()` has filled every `grad`. Null in any other sweep.
  std::vector<std::function<void()>>* after_backward = nullptr;
  std::uint64_t tape_position = 0;
  std::uint64_t last_storage_id = 0;  // it rises, so it tells what was made inside a transform
};

extern constinit thread_local Context context;

/// Gives a variable another value until the end of the scope.
template <class T>
class [[nodiscard]] Override {
 public:
  Override(T& variable, const std::type_identity_t<T>& value)
      : variable_(variable), old_(std::exchange(variable, value)) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = std::move(old_); }

 private:
  T& variable_;
  T old_;
};

}  // namespace detail
}  // namespace backtape
