#pragma once

// Benchmark results as tables for people.

#include <benchmark/benchmark.h>

#include <map>

/// Prints each op's times, its rate, that rate's share of this machine's peak, and plain Eigen's time.
class TableReporter : public benchmark::BenchmarkReporter {
 public:
  explicit TableReporter(bool is_float64) : is_float64_(is_float64) {}

  /// Microseconds by benchmark name, as JSON.
  void save(const std::string& path) const;

 private:
  bool ReportContext(const Context& context) override;
  void ReportRuns(const std::vector<Run>& runs) override;

  bool is_float64_;
  double peak_gflops_ = 0;
  std::map<std::string, double> times_;
};

/// Prints how the times in two saved runs differ.
void compare_runs(const std::string& before, const std::string& after);
