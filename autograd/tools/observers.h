#pragma once

// Guards that state the ops of their own thread for as long as they live.

#include <backtape/autograd/tensor.h>

#include <chrono>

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

/// Counts calls, time and the bytes of results for each op. An op that is made of others counts as one.
class [[nodiscard]] Profiler final : detail::Observer {
 public:
  struct Row {
    std::string op;
    bool backward = false;
    int64_t calls = 0;
    double seconds = 0;
    int64_t bytes = 0;
  };

  Profiler() = default;
  /// The slowest first.
  std::vector<Row> rows() const;
  std::string table() const;

 private:
  void begin(const OpScope& op) override;
  void produced(const Tensor& value) override;
  void end(const OpScope& op) noexcept override;

  struct Running {
    std::size_t row;
    std::chrono::steady_clock::time_point start;
  };
  std::vector<Row> rows_;
  std::vector<Running> running_;  // more than one when a backward rule starts a sweep of its own
};

}  // namespace backtape
