#include <backtape/autograd/cpu/platform.h>
#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/cpu/thread_pool.h>
#include <backtape/autograd/cpu/threading_tuner.h>
#include <backtape/autograd/error.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>

namespace backtape {
namespace {

using std::int64_t;

constexpr int kMaxThreads = 1024;

int default_thread_count() {
  const char* setting = std::getenv("BACKTAPE_NUM_THREADS");
  if (setting == nullptr || *setting == '\0') return std::min(platform::usable_cores(), kMaxThreads);
  const std::string_view text = setting;
  int count = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  require(*end == '\0' && count >= 1 && count <= kMaxThreads,
          "BACKTAPE_NUM_THREADS is \"{}\", not a whole number from 1 to {}", text, kMaxThreads);
  return count;
}

std::atomic<int> chosen_thread_count = 0;
std::atomic<int> thread_count_by_default = 0;
constinit thread_local int64_t offered = 0;
constinit thread_local detail::SimulatedThreads* simulation = nullptr;

/// Spins until `ready()`, or returns false after `patience`. It soon starts to yield, so that a
/// thread with real work, of this process or another, gets the core.
bool spin_until(const auto& ready, std::chrono::microseconds patience) {
  for (int spin = 0; spin < 1024; ++spin) {
    if (ready()) return true;
    platform::spin_pause();
  }
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!ready()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

class Worker;

/// Shares [first, last) of an op.
struct Shares {
  detail::RangeFunction function = nullptr;
  const void* closure = nullptr;
  std::deque<Worker>* workers = nullptr;
  int64_t count = 0;  // of the op's items
  int parts = 0;
  int first = 0;
  int last = 0;
  std::uint64_t float_mode = 0;  // the caller's

  /// Runs the first, and hands the later half on, again and again. So many threads start and end in a few steps.
  std::exception_ptr run() const noexcept;
};

/// A thread with a mailbox. Worker i always runs share i + 1, so that it finds the
/// rows of one op still in its cache at the next.
class alignas(128) Worker {
 public:
  Worker() {
    std::thread([this] { serve(); }).detach();
    while (state_.load() != State::Idle) std::this_thread::yield();
  }

  void post(const Shares& share) {
    share_ = share;
    state_.store(State::Posted);
    if (asleep_.load()) {
      {
        const std::lock_guard lock(mutex_);
      }
      wake_.notify_one();
    }
  }

  /// Waits for the share, or runs it here if the worker, asleep or without a core, has not begun it.
  std::exception_ptr finish() {
    if (claim(State::Idle)) return share_.run();
    const auto done = [this] { return state_.load(std::memory_order_acquire) == State::Idle; };
    while (!spin_until(done, std::chrono::milliseconds(20))) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    return error_ ? std::exchange(error_, nullptr) : nullptr;
  }

 private:
  enum class State : std::uint8_t { Starting, Idle, Posted, Running };

  bool posted() const { return state_.load() == State::Posted; }

  bool claim(State next) {
    State expected = State::Posted;
    return posted() && state_.compare_exchange_strong(expected, next);
  }

  [[noreturn]] void serve() {
    kernels::Scratch::prepare();
    std::uint64_t float_mode = platform::float_mode();
    state_.store(State::Idle);
    while (true) {
      if (!spin_until([this] { return posted(); }, std::chrono::microseconds(500))) {
        std::unique_lock lock(mutex_);
        asleep_.store(true);
        // Any wake-up leads back to spinning, even if the caller has taken its share back by then.
        if (!posted()) wake_.wait(lock);
        asleep_.store(false);
      }
      if (!claim(State::Running)) continue;
      // The closure points into the caller's frame, which is in another core's cache. Fetch its lines in parallel.
      for (int64_t at = -256; at < 512; at += 64) __builtin_prefetch(static_cast<const char*>(share_.closure) + at);
      if (share_.float_mode != float_mode) platform::set_float_mode(float_mode = share_.float_mode);
      error_ = share_.run();
      state_.store(State::Idle, std::memory_order_release);
    }
  }

  std::atomic<State> state_ = State::Starting;
  std::atomic<bool> asleep_ = false;
  Shares share_;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable wake_;
};

std::exception_ptr Shares::run() const noexcept {
  if (last - first == 1) {
    try {
      function(closure, count * first / parts, count * last / parts);
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }
  Shares earlier = *this;
  Shares later = *this;
  earlier.last = later.first = (first + last + 1) / 2;
  Worker& worker = (*workers)[later.first - 1];
  worker.post(later);
  const std::exception_ptr own_error = earlier.run();
  const std::exception_ptr other_error = worker.finish();
  return own_error ? own_error : other_error;
}

void simulate(int64_t count, int64_t shares, detail::RangeFunction function, const void* closure) {
  if (simulation->is_in_a_share) return function(closure, 0, count);
  const auto leave = [](bool* is_in_a_share) { *is_in_a_share = false; };
  const std::unique_ptr<bool, decltype(leave)> inside(&(simulation->is_in_a_share = true), leave);
  double longest = 0;
  for (int64_t i = 0; i < shares; ++i) {
    const auto start = std::chrono::steady_clock::now();
    function(closure, count * i / shares, count * (i + 1) / shares);
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    simulation->seconds_overlapped += std::min(seconds, longest);
    longest = std::max(seconds, longest);
  }
}

struct ThreadPool {
  std::atomic_flag busy;
  std::deque<Worker> workers;
  kernels::ThreadingTuner tuner;
  std::atomic<bool> is_tuned = true;  // for the present thread count

  /// Returns how many workers there are, which is fewer than `wanted` if the system refuses more.
  int64_t grow_to(int64_t wanted) noexcept {
    try {
      while (std::ssize(workers) < wanted) workers.emplace_back();
    } catch (const std::exception&) {
      chosen_thread_count = static_cast<int>(workers.size()) + 1;
    }
    return std::min<int64_t>(wanted, std::ssize(workers));
  }
};

std::atomic<ThreadPool*> the_pool = nullptr;  // never destroyed: its threads end with the process

ThreadPool& pool_of_this_process() {
  ThreadPool* pool = the_pool.load(std::memory_order_acquire);
  if (pool != nullptr) return *pool;
  auto fresh = std::make_unique<ThreadPool>();
  return the_pool.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

// A child has none of the workers, and starts its own.
[[gnu::constructor]] void leave_the_pool_at_fork() {
  platform::around_fork(nullptr, nullptr, [] { the_pool = nullptr; });
}

}  // namespace

void set_num_threads(int count) {
  require(count >= 1 && count <= kMaxThreads, "set_num_threads: {} is not from 1 to {}", count, kMaxThreads);
  chosen_thread_count = count;
  pool_of_this_process().is_tuned = false;
}

detail::SimulatedThreads::SimulatedThreads(int threads) : count(threads), outer_(simulation) {
  require(threads >= 1 && threads <= kMaxThreads, "cannot simulate {} threads, only 1 to {}", threads, kMaxThreads);
  simulation = this;
}
detail::SimulatedThreads::~SimulatedThreads() { simulation = outer_; }

int get_num_threads() {
  if (simulation != nullptr) return simulation->count;
  if (const int chosen = chosen_thread_count.load(std::memory_order_relaxed)) return chosen;
  if (thread_count_by_default.load(std::memory_order_relaxed) == 0) thread_count_by_default = default_thread_count();
  return thread_count_by_default.load(std::memory_order_relaxed);
}

void kernels::share_cores_among(int processes) {
  const bool is_set = std::getenv("BACKTAPE_NUM_THREADS") != nullptr;
  thread_count_by_default = std::max(1, default_thread_count() / (is_set ? 1 : processes));
}

int64_t kernels::shares_offered() { return offered; }

void detail::run_in_shares(int64_t count, int64_t most_shares, RangeFunction function, const void* closure) {
  ThreadPool* const pool = &pool_of_this_process();
  int64_t shares = std::min({count, most_shares, int64_t{get_num_threads()}});
  if (simulation != nullptr) return simulate(count, shares, function, closure);
  // A nested call, or one from a second thread, runs alone rather than wait for the pool.
  if (shares == 1 || pool->busy.test(std::memory_order_relaxed) || pool->busy.test_and_set(std::memory_order_acquire)) {
    return function(closure, 0, count);
  }
  if (!pool->is_tuned.load(std::memory_order_relaxed) && !pool->is_tuned.exchange(true)) pool->tuner = {};
  const bool is_shared = pool->tuner.shares(reinterpret_cast<const void*>(function), most_shares * kCyclesPerShare);
  shares = is_shared ? pool->grow_to(shares - 1) + 1 : 1;
  offered += shares - 1;
  const auto parts = static_cast<int>(shares);
  const std::exception_ptr first_error =
      Shares{function, closure, &pool->workers, count, parts, 0, parts, platform::float_mode()}.run();
  pool->busy.clear(std::memory_order_release);
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace backtape
