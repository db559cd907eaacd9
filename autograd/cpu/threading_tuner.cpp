#include <backtape/autograd/cpu/threading_tuner.h>

#include <algorithm>

namespace backtape::kernels {
namespace {

constexpr std::int64_t kAlwaysWorthSharing = 400'000;
constexpr std::int64_t kLongestRepetition = 2000;
constexpr std::chrono::milliseconds kWindow(2);

}  // namespace

bool ThreadingTuner::shares(const void* function, std::int64_t cycles, Clock::time_point (*now)()) {
  if (function == first_function_ && cycles == first_cycles_) {
    calls_since_first_ = 0;
    if (const Clock::time_point time = now(); time - start_ >= kWindow) {
      close_window(work_ / std::chrono::duration<double>(time - start_).count());
      start_ = time;
      work_ = 0;
    }
  } else if (first_function_ == nullptr || ++calls_since_first_ > kLongestRepetition) {
    *this = {};  // the program has moved on to other work
    first_function_ = function;
    first_cycles_ = cycles;
    start_ = now();
  }
  work_ += static_cast<double>(cycles);
  return !runs_alone_ || cycles >= kAlwaysWorthSharing;
}

void ThreadingTuner::close_window(double rate) {
  // A trial takes two windows: in the first, the caches settle.
  const int into_trial = ++window_ - windows_between_trials_;
  if (into_trial <= 0) usual_rate_ = into_trial == 0 ? std::max(usual_rate_, rate) : rate;
  if (into_trial == 0) runs_alone_ = !runs_alone_;
  if (into_trial < 2) return;
  const bool is_better = rate > usual_rate_ * (runs_alone_ ? 1.05 : 1);
  if (!is_better) runs_alone_ = !runs_alone_;
  windows_between_trials_ = is_better ? 3 : std::min(2 * windows_between_trials_, 96);
  window_ = 0;
}

}  // namespace backtape::kernels
