#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/resample.h>
#include <backtape/autograd/ops/window.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using namespace detail;

/// The share of one input in one result.
struct Tap {
  int64_t result;
  int64_t input;
  double weight;
};

pool::Vector<Tap> taps_of(const Resampling& how) {
  pool::Vector<Tap> taps;
  const auto [from, to] = std::pair(static_cast<double>(how.from), static_cast<double>(how.to));
  for (int64_t i = 0; i < how.to; ++i) {
    const auto place = static_cast<double>(i);
    if (how.filter == Filter::Area) {
      const auto [first, end] = std::pair(i * how.from / how.to, ceil_div((i + 1) * how.from, how.to));
      for (int64_t input = first; input < end; ++input)
        taps.push_back({i, input, 1 / static_cast<double>(end - first)});
      continue;
    }
    const auto scaled = [&](double x) { return how.factor > 0 ? x / how.factor : x * from / to; };
    const double exact = how.filter == Filter::Nearest  ? std::floor(scaled(place))
                         : how.filter == Filter::Linear ? scaled(place + 0.5) - 0.5
                                                        : place * (from - 1) / std::max(to - 1, 1.0);
    const double source = std::clamp(exact, 0.0, from - 1);
    const double beyond = source - std::floor(source);
    taps.push_back({i, static_cast<int64_t>(source), 1 - beyond});
    if (beyond > 0) taps.push_back({i, static_cast<int64_t>(source) + 1, beyond});
  }
  return taps;
}

/// A product with a sparse matrix, or with its transpose. The result keeps the input's memory order.
struct Resample {
  static constexpr kinds::Linear kind{"resample"};
  int64_t axis;
  Resampling how;
  bool is_transposed;

  Tensor run(const Tensor& x) const {
    pool::Vector<Tap> taps = taps_of(how);
    for (Tap& tap : taps) {
      if (is_transposed) std::swap(tap.result, tap.input);
    }
    const auto place_of = [](const Tap& tap) { return std::pair(tap.result, tap.input); };
    if (!std::ranges::is_sorted(taps, {}, place_of)) std::ranges::sort(taps, {}, place_of);
    const Tensor source = is_dense(x) ? x : copy_of(x);
    const int64_t length = is_transposed ? how.from : how.to;
    const Shape shape = x.shape().with(axis, length);
    Tensor result = allocate(shape, strides_in_order(shape, memory_order(x.shape(), source.strides())), x.dtype());
    const int64_t inner = result.strides()[axis];
    const auto apply = [&, plane_size = x.size(axis) * inner]<class T>(T* const results) {
      const auto add_plane = [&](const T* plane, T* __restrict to, int64_t first, int64_t end) {
        std::fill(to + first * inner, to + end * inner, T{0});
        const auto tap_at = [&](int64_t place) { return std::ranges::lower_bound(taps, place, {}, &Tap::result); };
        const std::span own(first == 0 ? taps.begin() : tap_at(first), end == length ? taps.end() : tap_at(end));
        if (inner == 1) {
          for (const Tap& tap : own) to[tap.result] += static_cast<T>(tap.weight) * plane[tap.input];
          return;
        }
        for (const Tap& tap : own) {
          const T* __restrict const from = plane + tap.input * inner;
          T* __restrict const sums = to + tap.result * inner;
          for (int64_t i = 0, count = inner; i < count; ++i) sums[i] += static_cast<T>(tap.weight) * from[i];
        }
      };
      // A band of results stays in the cache from its zeros to its sums.
      const int64_t band = std::max<int64_t>(4096 / std::max<int64_t>(inner, 1), 1);
      parallel_for(result.numel() == 0 ? 0 : result.numel() / inner, result.numel() + x.numel(),
                   [&](int64_t begin, int64_t end) {
                     for (int64_t plane = begin / length, at = begin; at < end;
                          plane += at == (plane + 1) * length ? 1 : 0) {
                       const int64_t first = at - plane * length;
                       at = std::min({end, (plane + 1) * length, at + band});
                       add_plane(data<T>(source) + plane * plane_size, results + plane * length * inner, first,
                                 at - plane * length);
                     }
                   });
    };
    x.dtype() == kFloat32 ? apply(data<float>(result)) : apply(data<double>(result));
    return result;
  }
  void transpose(ReverseStep& step) const { step.give(0, dispatch(Resample{axis, how, !is_transposed}, step.grad())); }
  Resample batched(int64_t /*size*/) const { return {axis + 1, how, is_transposed}; }
  auto attributes() const { return std::tie(axis, how, is_transposed); }
};

}  // namespace

Tensor detail::resampled(const Tensor& x, int64_t axis, const Resampling& how) {
  if (is_floating(x.dtype())) return dispatch(Resample{axis, how, false}, x);
  pool::Vector<int64_t> nearest;
  for (const Tap& tap : taps_of(how)) nearest.push_back(tap.input);
  return index_select(x, axis, tensor(nearest));
}

Tensor interpolate(const Input& x, const InterpolateOptions& options) {
  const OpScope scope("interpolate", x.where);
  const int64_t axes = x.dim() - 2;
  const bool is_nearest = options.mode == Interpolation::Nearest;
  require(axes >= 1 && axes <= 3 && (is_nearest || axes == static_cast<int64_t>(options.mode)),
          "takes [batch, channels, ...] with as many further axes as the mode has, not {}", x.shape());
  require(options.size.empty() != options.scale_factor.empty(), "needs either a size or a scale factor, for {}",
          x.shape());
  require(!is_nearest || !options.align_corners, "only a linear mode can align the corners of {}", x.shape());
  if (!is_nearest) require_floating(x);
  const Filter filter = is_nearest              ? Filter::Nearest
                        : options.align_corners ? Filter::LinearFromCorners
                                                : Filter::Linear;
  pool::Vector<std::pair<int64_t, Resampling>> passes;
  for (int64_t i = axes; i-- > 0;) {
    const double factor = options.size.empty() ? options.scale_factor.at(i, axes) : 0;
    const double size = options.size.empty() ? std::floor(static_cast<double>(x.size(2 + i)) * factor)
                                             : static_cast<double>(options.size.at(i, axes));
    require(size >= 1 && size <= 0x1p30 && x.size(2 + i) > 0, "cannot resize axis {} of {} to {}", 2 + i, x.shape(),
            size);
    const auto to = static_cast<int64_t>(size);
    passes.push_back({2 + i, {filter, x.size(2 + i), to, to == x.size(2 + i) ? 0 : factor}});
  }
  // The axes that shrink go first, so that the others have less to do. An exported order must serve every size.
  const auto rank_of = [](const auto& pass) {
    return pass.second.to < pass.second.from ? pass.first - kMaxRank : kMaxRank - pass.first;
  };
  if (!is_exporting()) std::ranges::sort(passes, {}, rank_of);
  Tensor result = x;
  for (const auto& [axis, how] : passes) result = resampled(result, axis, how);
  return result;
}

}  // namespace backtape
