// Ops that carry a running value along an axis.

#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/reducer.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using namespace detail;

/// Each result is `next(the running value, the element, the element of `other`)`. The running value starts as `start`,
/// and is kept in the widest type, so that float32 does not stall.
Tensor scan(const Tensor& x, const Tensor& other, int64_t axis, bool backwards, double start, int64_t cycles,
            const auto& next) {
  Tensor result = allocate(x.shape(), std::max(x.dtype(), kInt64));
  const bool is_ready = x.is_contiguous() && x.dtype() == result.dtype();
  if (!is_ready) copy_into(result, x);
  const Tensor& source = is_ready ? x : result;
  const Tensor second = other.defined() ? row_major(other) : source;
  const AroundAxis around(x.shape(), axis);
  // Along the last axis, a few rows go side by side, so that they overlap in the processor.
  constexpr int64_t kLanes = 64;
  constexpr int64_t kRows = 4;
  const int64_t bands = ceil_div(around.inner, kLanes);
  const int64_t step = backwards ? -around.inner : around.inner;
  const auto run = [&]<class T, class Total>(T* to, Total first) {
    const T* const from = data<T>(source);
    const T* const beside = data<T>(second);
    const auto advance = [&](int64_t at, auto lanes, int64_t lane_step) {
      Total totals[kLanes];
      std::fill_n(totals, int64_t{lanes}, first);
      for (int64_t i = 0; i < around.length; ++i, at += step) {
        for (int64_t j = 0, place = at; j < lanes; ++j, place += lane_step)
          to[place] = static_cast<T>(
              totals[j] = next(totals[j], static_cast<Total>(from[place]), static_cast<Total>(beside[place])));
      }
    };
    parallel_for(around.outer * bands, cycles * x.numel(), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t at =
            (task / bands * around.length + (backwards ? around.length - 1 : 0)) * around.inner + task % bands * kLanes;
        if (around.inner > 1) {
          advance(at, std::min(kLanes, around.inner - task % bands * kLanes), 1);
        } else if (task + kRows <= end) {
          advance(at, std::integral_constant<int64_t, kRows>(), around.length), task += kRows - 1;
        } else {
          advance(at, std::integral_constant<int64_t, 1>(), 0);
        }
      }
    });
  };
  if (result.dtype() == kFloat32) run(data<float>(result), start);
  if (result.dtype() == kFloat64) run(data<double>(result), start);
  if constexpr (std::integral<decltype(next(0UL, 0UL, 0UL))>) {
    if (result.dtype() == kInt64) run(data<int64_t>(result), static_cast<std::uint64_t>(start));
  }
  return result;
}

struct Cumsum {
  static constexpr kinds::Linear kind{"cumsum"};
  int64_t axis;
  bool backwards;

  Tensor run(const Tensor& x) const {
    return scan(x, {}, axis, backwards, 0, 2, [](auto total, auto term, auto /*unused*/) { return total + term; });
  }
  void transpose(ReverseStep& step) const { step.give(0, dispatch(Cumsum{axis, !backwards}, step.grad())); }
  Cumsum batched(int64_t /*size*/) const { return {axis + 1, backwards}; }
  auto attributes() const { return std::tie(axis, backwards); }
};

/// h[i] = terms[i] + factors[i] h[i − 1], or with i + 1 if it goes backwards. The other scans' gradients are such.
struct LinearScan {
  static constexpr kinds::Other kind{"linear_scan", kSecond | kResult};
  int64_t axis;
  bool backwards;

  Tensor run(const Tensor& terms, const Tensor& factors) const {
    return scan(terms, factors, axis, backwards, 0, 2,
                [](double h, double term, double factor) { return term + factor * h; });
  }
  /// The transpose of the scan, applied to g.
  Tensor transposed(const Tensor& g, const Tensor& factors) const {
    return dispatch(LinearScan{axis, !backwards}, g, from_neighbour(factors, !backwards));
  }
  Tensor from_neighbour(const Tensor& x, bool later) const { return shifted(x, axis, 0, later ? -1 : 1); }
  void backward(ReverseStep& step) const {
    const Tensor slopes = transposed(step.grad(), step.input(1));
    if (step.needs(1)) step.give(1, slopes * from_neighbour(step.value(0), backwards));
    step.give(0, slopes);
  }
  LinearScan batched(int64_t /*size*/) const { return {axis + 1, backwards}; }
  auto attributes() const { return std::tie(axis, backwards); }
};

struct Cumprod {
  static constexpr kinds::Other kind{"cumprod", kFirst | kResult};
  int64_t axis;

  Tensor run(const Tensor& x) const {
    return scan(x, {}, axis, false, 1, 2, [](auto product, auto factor, auto /*unused*/) { return product * factor; });
  }
  void backward(ReverseStep& step) const {
    step.give(0, shifted(step.value(0), axis, 1) * LinearScan{axis, false}.transposed(step.grad(), step.input(0)));
  }
  Cumprod batched(int64_t /*size*/) const { return {axis + 1}; }
  auto attributes() const { return std::tie(axis); }
};

struct LogCumSumExp {
  static constexpr kinds::Other kind{"logcumsumexp", kFirst | kResult};
  int64_t axis;

  Tensor run(const Tensor& x) const {
    return scan(x, {}, axis, false, -INFINITY, 40, [](double total, double term, double /*unused*/) {
      return (total < term ? term : total) + std::log1p(std::exp(total == term ? 0 : -std::abs(total - term)));
    });
  }
  /// The slope of y[j] by x[i] is exp(x[i] − y[j]), which is a product of factors of at most 1.
  void backward(ReverseStep& step) const {
    const Tensor y = step.value(0);
    const Tensor shift = where(y == -INFINITY, 0, y);
    const Tensor decays = exp(shifted(y, axis, -INFINITY) - shift);
    step.give(0, exp(step.input(0) - shift) * LinearScan{axis, false}.transposed(step.grad(), decays));
  }
  LogCumSumExp batched(int64_t /*size*/) const { return {axis + 1}; }
  auto attributes() const { return std::tie(axis); }
};

}  // namespace

Tensor detail::shifted(const Tensor& x, int64_t axis, Scalar fill, int64_t places) {
  if (x.size(axis) == 0) return x;
  pool::Vector<int64_t> amounts(2 * (x.dim() - axis));
  amounts[amounts.size() - 2] = places, amounts.back() = -places;
  return pad(x, amounts, fill);
}

Tensor cumsum(const Input& x, Axis axis) {
  const OpScope scope("cumsum", x.where);
  return dispatch(Cumsum{wrap_axis(axis, x.shape()), false}, x);
}

Tensor cumprod(const Input& x, Axis axis) {
  const OpScope scope("cumprod", x.where);
  return dispatch(Cumprod{wrap_axis(axis, x.shape())}, x);
}

Tensor logcumsumexp(const Input& x, Axis axis) {
  const OpScope scope("logcumsumexp", x.where);
  return dispatch(LogCumSumExp{wrap_axis(axis, x.shape())}, x.to(floating_for(x.dtype())));
}

Tensor diff(const Input& x, Integer n, Axis axis) {
  const OpScope scope("diff", x.where);
  require(n >= 0, "the order must not be negative, and is {}", n);
  Tensor result = n == 0 ? x.clone() : Tensor(x);
  for (int64_t i = 0; i < std::min<int64_t>(n, x.size(wrap_axis(axis, x.shape())) + 1); ++i) {
    const auto [later, earlier] = std::pair(slice(result, axis, 1), slice(result, axis, 0, -1));
    result = x.dtype() == kBool ? later != earlier : later - earlier;
  }
  return result;
}

}  // namespace backtape
