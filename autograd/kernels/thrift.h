#pragma once

#include <chrono>
#include <cstdint>

namespace backtape::kernels {

/// Finds out by trial whether ops of middling size repay their threads. That turns on how far apart the
/// cores' caches are and what else runs there, which on a shared machine changes by the second.
///
/// Programs repeat themselves, so it measures the work done in windows of whole repetitions, and now and
/// then runs one window the other way. No result depends on its verdict.
class Thrift {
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
