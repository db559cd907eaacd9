#include <backtape/data/formats/folders.h>

#include <CLI/CLI.hpp>

#include "benchmarks/ops/op_benchmarks.h"
#include "benchmarks/report.h"
#include "benchmarks/workloads/training.h"

namespace {

/// Once, in a process of its own, since memory that is fresh from the system is part of a reader's cost.
void time_reading(const std::string& path, bool is_plain) {
  const auto start = std::chrono::steady_clock::now();
  const auto plain = [&] {
    const bt::data::Table table = bt::data::read_csv(path);
    std::vector<std::string> numeric = table.names();
    std::erase_if(numeric, [&](const std::string& name) { return table.column(name).is_text; });
    return table.numbers(numeric);
  };
  const bt::Tensor values = is_plain                         ? plain()
                            : bt::data::has_table_name(path) ? bt::data::read_table(path).inputs
                            : path.ends_with(".npz")         ? bt::data::read_npz(path).begin()->second
                            : path.ends_with(".npy")         ? bt::data::read_npy(path)
                                                             : bt::data::read_idx(path);
  benchmark::DoNotOptimize(bt::amax(values));
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  std::string word;
  double peak_kb = 0;
  for (std::ifstream status("/proc/self/status"); status >> word;) {
    if (word == "VmHWM:") status >> peak_kb;
  }
  fmt::print("{{\"seconds\": {}, \"peak_mb\": {}, \"result_mb\": {}}}\n", took.count(), peak_kb / 1024,
             static_cast<double>(values.nbytes()) / (1 << 20));
}

int run(int argc, char** argv) {
  CLI::App program("Times ops, forward and backward apart. Any --benchmark_ flag gives Google Benchmark's own output.",
                   "backtape-bench");
  ops::Choice choice;
  std::vector<int64_t> shape;
  std::vector<std::string> runs;
  std::string type = "float32";
  std::string group = "op";
  std::string save;
  std::string file;
  bool is_plain = false;
  std::vector<std::string> names;
  for (const bt::table::Row& row : bt::table::rows()) names.push_back(row.name);
  program.add_option("op", choice.names, "Ops to time (default: all)")->check(CLI::IsMember(names).description(""));
  program.add_option("--shape", shape, "Rows, columns and, for products, the result's columns (default: three sizes)")
      ->delimiter(',')
      ->expected(2, 3)
      ->check(CLI::PositiveNumber);
  program.add_option("--dtype", type)->check(CLI::IsMember({"float32", "float64"}));
  program.add_option("--layout", choice.layouts, "Of the first input")
      ->delimiter(',')
      ->check(CLI::IsMember({"contiguous", "transposed"}));
  program.add_option_function<int>("--threads", bt::set_num_threads);
  program.add_option("--group", group, "Time layers, workloads, models, compiled programs or decompositions instead")
      ->check(CLI::IsMember({"op", "layer", "workload", "model", "program", "linalg"}));
  program
      .add_option("--simulate", workloads::simulated_threads(), "Show what limits a training step on so many threads")
      ->delimiter(',');
  program.add_option("--save", save, "Keep the times in a file");
  program.add_option("--compare", runs, "Compare two such files")->expected(2);
  program.add_option("--read", file, "Time the reading of a data file");
  program.add_flag("--plain", is_plain, "Read it with read_csv");

  const bool is_raw =
      std::any_of(argv, argv + argc, [](std::string_view word) { return word.starts_with("--benchmark_"); });
  std::vector<char*> flags(argv, argv + argc);
  std::string brief = "--benchmark_min_time=0.05";
  if (!is_raw) flags = {argv[0], brief.data()};
  int count = static_cast<int>(flags.size());
  benchmark::Initialize(&count, flags.data());
  try {
    is_raw ? program.parse(count, flags.data()) : program.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return program.exit(error) == 0 ? 0 : 2;
  }
  if (!runs.empty()) return compare_runs(runs[0], runs[1]), 0;
  if (!file.empty()) return time_reading(file, is_plain), 0;

  if (!shape.empty()) choice.sizes = {{shape[0], shape[1], shape.back()}};
  choice.type = type == "float64" ? bt::kFloat64 : bt::kFloat32;
  choice.with_eigen = !is_raw;
  ops::register_all(choice);
  if (is_raw) return benchmark::RunSpecifiedBenchmarks() > 0 ? 0 : 1;
  TableReporter reporter(type == "float64");
  benchmark::RunSpecifiedBenchmarks(&reporter, "^" + group + "/");
  if (!save.empty()) reporter.save(save);
  return 0;
}

}  // namespace

int main(int argc, char** argv) try { return run(argc, argv); } catch (const std::exception& error) {
  std::fprintf(stderr, "backtape-bench: %s\n", error.what());
  return 1;
}
