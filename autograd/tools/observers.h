#pragma once

// Guards that state the ops of their own thread for as long as they live.

#include <backtape/autograd/parallel.h>
#include <backtape/autograd/tensor.h>

#include <chrono>
#include <optional>

namespace backtape {

/// What an AnomalyGuard lets pass.
struct AnomalyOptions {
  bool allow_infinity = false;  ///< For models that mask with −∞ on purpose.
};

/// Throws at the first op, forward or backward, whose result holds NaN or an infinity.
class [[nodiscard]] AnomalyGuard final : detail::Observer {
 public:
  explicit AnomalyGuard(AnomalyOptions options = {}) : options_(options) {}

 private:
  void produced(const Tensor& value) override;
  bool is_debugging() const override { return true; }

  AnomalyOptions options_;
};

/// What a Profiler runs on.
struct ProfilerOptions {
  /// If set, ops are cut into shares for this many threads, which the calling thread runs and times one by one. That
  /// shows what would limit a larger machine, but for its memory's bandwidth and the time that threads take to meet.
  int threads = 0;
};

/// Counts calls, time and the bytes of results for each op. An op that is made of others counts as one.
class [[nodiscard]] Profiler final : detail::Observer {
 public:
  struct Row {
    std::string op;
    bool backward = false;
    int64_t calls = 0;
    double seconds = 0;
    int64_t bytes = 0;
    double critical_seconds = 0;  ///< With simulated threads, counting only the longest share of each loop.
  };

  explicit Profiler(ProfilerOptions options = {});
  /// The slowest first.
  std::vector<Row> rows() const;
  std::string table() const;
  /// All the time since it was made, in ops or not, and what is left of that on the critical path.
  double seconds() const;
  double critical_seconds() const { return seconds() - overlapped(); }

 private:
  void begin(const OpScope& op) override;
  void produced(const Tensor& value) override;
  void end(const OpScope& op) noexcept override;

  struct Running {
    std::size_t row;
    std::chrono::steady_clock::time_point start;
    double overlapped_before;
  };
  double overlapped() const { return simulation_ ? simulation_->seconds_overlapped : 0; }

  std::optional<detail::SimulatedThreads> simulation_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::vector<Row> rows_;
  std::vector<Running> running_;  // more than one when a backward rule starts a sweep of its own
};

}  // namespace backtape
