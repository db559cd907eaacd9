#include <benchmark/benchmark.h>

#include "benchmarks/ops/op_benchmarks.h"

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  ops::register_all({});
  benchmark::RunSpecifiedBenchmarks();
}
