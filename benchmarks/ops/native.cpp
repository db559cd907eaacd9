#include "benchmarks/ops/native.h"

#include <Eigen/Core>
#include <benchmark/benchmark.h>
#include <hwy/highway.h>

namespace ops {
namespace {

template <class T>
std::function<void()> eigen_op(const std::string& op, int64_t r, int64_t c, int64_t k) {
  using Array = Eigen::Array<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const auto run = [&](auto formula) -> std::function<void()> {
    const Array y = op == "matmul" ? Array::Random(c, k) : Array::Random(r, c);
    return [formula, x = Array(Array::Random(r, c) + 2), y, out = Array()]() mutable {
      formula(out, x, y);
      benchmark::DoNotOptimize(out.data());
    };
  };
#define EIGEN_OP(name, statement) \
  if (op == (name)) return run([](Array& out, const Array& x, [[maybe_unused]] const Array& y) { statement; })
  EIGEN_OP("add", out = x + y);
  EIGEN_OP("add_row", out = x.rowwise() + y.row(0));
  EIGEN_OP("mul", out = x * y);
  EIGEN_OP("div", out = y / x);
  EIGEN_OP("relu", out = x.max(0));
  EIGEN_OP("exp", out = x.exp());
  EIGEN_OP("log", out = x.log());
  EIGEN_OP("sqrt", out = x.sqrt());
  EIGEN_OP("tanh", out = x.tanh());
  EIGEN_OP("sigmoid", out = x.logistic());
  EIGEN_OP("sum", out.setConstant(1, 1, x.sum()));
  EIGEN_OP("sum_rows", out = x.colwise().sum());
  EIGEN_OP("sum_columns", out = x.rowwise().sum());
  EIGEN_OP("contiguous", out = x.transpose());
  EIGEN_OP("matmul", (out.resize(x.rows(), y.cols()), out.matrix().noalias() = x.matrix() * y.matrix()));
  return nullptr;
}

}  // namespace

std::function<void()> with_eigen(const std::string& op, int64_t r, int64_t c, int64_t k, bool is_float64) {
  return is_float64 ? eigen_op<double>(op, r, c, k) : eigen_op<float>(op, r, c, k);
}

double burn_arithmetic() {
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr int kRounds = 2'000'000;
  constexpr int kSums = 12;
  const hn::ScalableTag<float> tag;
  float seed = 0.5;
  benchmark::DoNotOptimize(seed);
  const auto factor = hn::Set(tag, seed);
  hn::Vec<decltype(tag)> sums[kSums];
  for (auto& sum : sums) sum = hn::Set(tag, seed += 1);
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (auto& sum : sums) sum = hn::MulAdd(sum, factor, factor);
  }
  for (const auto& sum : sums) seed += hn::GetLane(sum);
  benchmark::DoNotOptimize(seed);
  return 2.0 * kRounds * kSums * static_cast<double>(hn::Lanes(tag));
}

}  // namespace ops
