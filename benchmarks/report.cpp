#include "benchmarks/report.h"

#include <backtape/autograd.h>
#include <backtape/data/files.h>

#include <nlohmann/json.hpp>

#include <cmath>
#include <cstring>

#include "benchmarks/ops/native.h"

namespace {

namespace bt = backtape;

/// The best rate of `work(thread)`, which returns how much it did, on all threads at once.
double best_rate(const std::function<double(int64_t)>& work) {
  double best = 0;
  for (int round = 0; round < 5; ++round) {
    std::atomic<double> amount = 0;
    const auto start = std::chrono::steady_clock::now();
    bt::parallel_for(bt::get_num_threads(), INT32_MAX, [&](int64_t begin, int64_t end) {
      for (int64_t thread = begin; thread < end; ++thread) amount += work(thread);
    });
    best = std::max(
        best, amount / std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

/// GB/s of memcpy through as much memory as an op touches, and so through the same level of cache.
double copy_rate(double bytes) {
  const int64_t half = std::max<int64_t>(4096, static_cast<int64_t>(bytes) / 2 / bt::get_num_threads());
  const bt::Tensor memory = bt::zeros({bt::get_num_threads(), 2, half}, bt::kUInt8);
  return best_rate([&](int64_t thread) {
    const bt::Tensor part = memory[thread];
    std::uint8_t* const own = part.mutable_span<std::uint8_t>().data();
    int64_t moved = 0;
    for (; moved < 20'000'000; moved += 2 * half) benchmark::DoNotOptimize(std::memcpy(own + half, own, half));
    return static_cast<double>(moved);
  });
}

std::string duration_text(double microseconds) {
  if (microseconds < 1) return fmt::format("{:.0f} ns", 1e3 * microseconds);
  return microseconds < 1e3 ? fmt::format("{:.3g} us", microseconds) : fmt::format("{:.4g} ms", microseconds / 1e3);
}

std::map<std::string, double> load_run(const std::string& path) {
  try {
    return nlohmann::json::parse(bt::data::bytes_of(bt::data::read_bytes(path)));
  } catch (const nlohmann::json::exception&) {
    bt::fail("{} is not a run that --save wrote", path);
  }
}

}  // namespace

bool TableReporter::ReportContext(const Context& /*context*/) {
  peak_gflops_ = best_rate([](int64_t /*thread*/) { return ops::burn_arithmetic(); }) / (is_float64_ ? 2 : 1);
  fmt::print(
      "{} threads. The peak is {:.0f} GFLOP/s, or memcpy's rate through as many bytes. Eigen has one thread.\n\n",
      bt::get_num_threads(), peak_gflops_);
  fmt::print("{:<62}{:>10}{:>16}{:>9}{:>11}\n", "Benchmark", "Time", "Rate", "Of peak", "Eigen");
  return true;
}

void TableReporter::ReportRuns(const std::vector<Run>& runs) {
  for (const Run& run : runs) {
    const std::string& name = run.run_name.function_name;
    const double microseconds = times_[name] = run.GetAdjustedRealTime();
    const auto counter = [&](const char* key) { return run.counters.contains(key) ? run.counters.at(key).value : 0; };
    const double rate = counter("GFLOP") + counter("GB");
    const double peak = counter("GB") > 0 ? copy_rate(1e3 * rate * microseconds) : peak_gflops_;
    if (run.iterations == 0 || microseconds == 0) {
      fmt::print("{:<62}failed; --benchmark_filter={} says why\n", name, name);
      continue;
    }
    fmt::print("{:<62}{:>10}{:>16}{:>9}{:>11}\n", name, duration_text(microseconds),
               rate > 0 ? fmt::format("{:.1f} {}/s", rate, counter("GB") > 0 ? "GB" : "GFLOP") : "",
               rate > 0 ? fmt::format("{:.0f}%", 100 * rate / peak) : "",
               counter("eigen_us") > 0 ? duration_text(counter("eigen_us")) : "");
    std::fflush(stdout);
  }
}

void TableReporter::save(const std::string& path) const {
  bt::data::write_file(path, {nlohmann::json(times_).dump(1)});
}

void compare_runs(const std::string& before, const std::string& after) {
  const auto old_times = load_run(before);
  double log_sum = 0;
  int count = 0;
  for (const auto& [name, time] : load_run(after)) {
    if (!old_times.contains(name) || !(old_times.at(name) * time > 0)) continue;
    const double speed_up = old_times.at(name) / time;
    fmt::print("{:<62}{:>10} ->{:>10}{:>8.2f}x\n", name, duration_text(old_times.at(name)), duration_text(time),
               speed_up);
    log_sum += std::log(speed_up);
    ++count;
  }
  bt::require(count > 0, "the two runs have no benchmark in common");
  fmt::print("The second run is {:.2f} times as fast, as a geometric mean over {}.\n", std::exp(log_sum / count),
             count);
}
