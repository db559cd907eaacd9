#pragma once

#include <chrono>
#include <cstdint>

namespace backtape::kernels {

/// Decides by timing whether ops of middling size run on several threads or on one. Which is faster depends on
/// the distance between the cores' caches and on other load, which on a shared machine changes by the second.
///
/// It measures the rate of work over windows of whole training steps, which it knows by an op that recurs. Now and
/// then it tries the other choice for one window, and keeps the faster. No result depends on it.
class ThreadingTuner {
 public:
  using Clock = std::chrono::steady_clock;

  /// Notes an op, known by its function and cost, and says whether to share it out.
  bool shares(const void* function, std::int64_t cycles, Clock::time_point (*now)() = Clock::now);

 private:
  void close_window(double rate);

  const void* first_function_ = nullptr;  // of the window, which ends when that op comes round again
  std::int64_t first_cycles_ = 0;
  std::int64_t calls_since_first_ = 0;
  Clock::time_point start_;
  double work_ = 0;

  bool runs_alone_ = false;
  double usual_rate_ = 0;
  int window_ = 0;
  int windows_between_trials_ = 3;
};

}  // namespace backtape::kernels
