#pragma once

#include <backtape/autograd/context.h>

#include <atomic>
#include <memory>

namespace backtape {
namespace detail {
using WatchedCell = std::shared_ptr<std::atomic<double>>;
void note_watched(const WatchedCell& cell, double value);
}  // namespace detail

/// Does the work now. If a function is being traced, it is also done after each call of the compiled function.
void repeat_in_compiled_calls(const std::function<void()>& work);

/// A number in a global or a member that compiled functions may read. They keep a program for each of its values.
/// Copies share the number.
class Watched {
 public:
  explicit Watched(double value = 0) : cell_(std::make_shared<std::atomic<double>>(value)) {}
  Watched(const Watched&) = default;
  Watched& operator=(const Watched&) = delete;
  ~Watched() = default;

  double get() const {
    const double value = cell_->load(std::memory_order_relaxed);
    if (is_transforming()) detail::note_watched(cell_, value);
    return value;
  }
  void set(double value) const { cell_->store(value, std::memory_order_relaxed); }

 private:
  detail::WatchedCell cell_;
};

}  // namespace backtape
