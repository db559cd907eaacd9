#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/shard.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

namespace backtape {
namespace {

using namespace detail;

std::atomic<std::uint64_t> seed_for_new_threads = 0;
std::atomic<int64_t> threads_seeded = 0;
constinit thread_local std::optional<Generator> threads_generator;

/// Takes the next numbers of a generator, for `fill(shape, generator, parameters...)`.
template <class Fill, class... Parameters>
struct Draw {
  kinds::Effect kind;
  Shape shape;
  Generator* given;  // null for that of whichever thread runs it
  std::tuple<Parameters...> parameters;

  Generator* generator() const { return given != nullptr ? given : &default_generator(); }
  Tensor run() const {
    return std::apply([&](const auto&... each) { return Fill()(shape, *generator(), each...); }, parameters);
  }
  Draw batched(int64_t size) const { return {kind, shape.inserted(0, size), given, parameters}; }
  auto attributes() const { return std::tuple(shape, parameters, reinterpret_cast<std::uintptr_t>(given)); }
};

template <class Fill, class... Parameters>
Tensor draw(const char* name, const Shape& shape, Generator& generator, Fill /*fill*/, Parameters... parameters) {
  const bool is_default = threads_generator && &generator == &*threads_generator;
  return dispatch(Draw<Fill, Parameters...>{name, shape, is_default ? nullptr : &generator, {parameters...}});
}

/// For each number u in [0, 1), the first place in its row of running totals that is above u times the last.
struct PickByTotals {
  static constexpr kinds::Constant kind{"multinomial"};

  static Tensor run(const Tensor& running_totals, const Tensor& draws) {
    const auto [totals, uniform] = std::pair(row_major(running_totals), row_major(draws));
    Tensor result = allocate(draws.shape(), kInt64);
    for (int64_t i = 0; i < result.numel(); ++i) {
      const std::span row(data<double>(totals) + i / draws.size(-1) * totals.size(-1),
                          static_cast<size_t>(totals.size(-1)));
      const double target = std::min(data<double>(uniform)[i] * row.back(), std::nextafter(row.back(), 0.0));
      data<int64_t>(result)[i] = std::ranges::upper_bound(row, target) - row.begin();
    }
    return result;
  }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
};

/// A result that has only x's shape from it still belongs to x's shard.
Tensor sharded_like(const Tensor& x, Tensor result) {
  if (is_sharded(x)) result.impl().sharded = true;
  return result;
}

/// Each element is `from_bits(64 random bits, parameters...)`.
template <class FromBits, class... Parameters>
Tensor drawn(const char* name, const Shape& shape, Generator& generator, FromBits /*from_bits*/,
             Parameters... parameters) {
  const auto fill = [](const Shape& sizes, Generator& source, Parameters... each) {
    using T = decltype(FromBits()(std::uint64_t{0}, each...));
    Tensor result = allocate(sizes, dtype_of<T>);
    T* const values = data<T>(result);
    const Generator stream = source.take(result.numel());
    parallel_for(result.numel(), 4 * result.numel(), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) values[i] = FromBits()(stream.peek(i), each...);
    });
    return result;
  };
  return draw(name, shape, generator, fill, parameters...);
}

/// The least number of the type that is not below `low`, and the greatest that is below `high`.
template <class T>
std::pair<double, double> bounds_in(double low, double high) {
  constexpr T kLargest = std::numeric_limits<T>::max();
  require(low >= -kLargest && high <= kLargest, "uniform: [{}, {}) does not fit {}", low, high, dtype_of<T>);
  const auto least = static_cast<T>(low);
  const auto greatest = static_cast<T>(high);
  return {least < low ? std::nextafter(least, kLargest) : least,
          greatest >= high ? std::nextafter(greatest, -kLargest) : greatest};
}

Tensor fill_uniform(const Shape& shape, Generator& generator, DType type, double low, double high) {
  Tensor result = rand(shape, type, generator);
  // The width can overflow, and rounding can reach either bound.
  const auto [least, greatest] = type == kFloat32 ? bounds_in<float>(low, high) : bounds_in<double>(low, high);
  if (least > greatest) return result.fill_(low);
  const double parts = high - low > std::numeric_limits<float>::max() ? 2 : 1;
  (result *= high / parts - low / parts) += low / parts;
  if (parts != 1) result *= parts;
  map_into(result, {kernels::of(type).clamp}, result, full({}, least, type), full({}, greatest, type));
  return result;
}

/// Box and Muller's transform: a radius and an angle give two independent values.
Tensor fill_normal(const Shape& shape, Generator& generator, DType type) {
  const int64_t count = shape.numel();
  const int64_t pairs = ceil_div(count, 2);
  Tensor result = allocate(shape, type);
  Generator radii = generator.take(pairs);
  Generator angles = generator.take(pairs);
  int64_t first = 0;
  do {  // a cacheful at a time
    const int64_t size = std::min<int64_t>(pairs - first, 1 << 16);
    const int64_t sines = std::min(size, count - pairs - first);
    const Tensor radius = sqrt(-2 * log(1 - rand({size}, type, radii)));
    const Tensor angle = 2 * std::numbers::pi * rand({size}, type, angles);
    copy_into(alias(result, {size}, {1}, first), radius * cos(angle));
    copy_into(alias(result, {sines}, {1}, pairs + first), slice(radius * sin(angle), 0, 0, sines));
    first += size;
  } while (first < pairs);
  return result;
}

/// Each row is a permutation.
Tensor fill_permutations(const Shape& shape, Generator& generator) {
  const int64_t count = shape.back();
  Tensor result = row_major_copy(arange(count).expand(shape));
  for (auto* row = data<int64_t>(result); row < data<int64_t>(result) + result.numel(); row += count) {
    for (int64_t i = count - 1; i > 0; --i) std::swap(row[i], row[generator.below(i + 1)]);
  }
  return result;
}

/// A function as a type.
template <auto kFunction>
constexpr auto kCall = [](auto&... arguments) { return kFunction(arguments...); };

}  // namespace

Generator& default_generator() {
  return threads_generator ? *threads_generator : threads_generator.emplace(seed_for_new_threads, threads_seeded++);
}

void manual_seed(std::uint64_t seed, int64_t stream) { threads_generator.emplace(seed, stream); }

void manual_seed(std::uint64_t seed) {
  manual_seed(seed, 0);
  seed_for_new_threads = seed;
  threads_seeded = 1;
}

Tensor rand(const Shape& shape, DType type, Generator& generator) {
  require(is_floating(type), "random real numbers need a float type, not {}", type);
  if (type == kFloat32) {
    return drawn("rand", shape, generator,
                 [](std::uint64_t bits) { return static_cast<float>(static_cast<int>(bits >> 40)) * 0x1p-24F; });
  }
  return drawn("rand", shape, generator,
               [](std::uint64_t bits) { return static_cast<double>(static_cast<int64_t>(bits >> 11)) * 0x1p-53; });
}

Tensor rand(const Shape& shape, Generator& generator) { return rand(shape, kFloat32, generator); }
Tensor rand_like(const Input& x, Generator& generator) {
  return sharded_like(x, rand(x.shape(), x.dtype(), generator));
}

Tensor uniform(double low, double high, const Shape& shape, DType type, Generator& generator) {
  require(low <= high, "uniform: {} is above {}", low, high);
  return draw("uniform", shape, generator, kCall<fill_uniform>, type, low, high);
}

Tensor randn(const Shape& shape, DType type, Generator& generator) {
  return draw("randn", shape, generator, kCall<fill_normal>, type);
}

Tensor randn(const Shape& shape, Generator& generator) { return randn(shape, kFloat32, generator); }
Tensor randn_like(const Input& x, Generator& generator) {
  return sharded_like(x, randn(x.shape(), x.dtype(), generator));
}

Tensor normal(double mean, double deviation, const Shape& shape, DType type, Generator& generator) {
  require(deviation >= 0, "normal: the standard deviation {} is negative", deviation);
  Tensor result = randn(shape, type, generator);
  return (result *= deviation) += mean;
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, Generator& generator) {
  int64_t range = 0;
  require(low < high && !__builtin_sub_overflow(high, low, &range), "randint: cannot draw from [{}, {})", low, high);
  const auto from_bits = [](std::uint64_t bits, int64_t first, int64_t count) {
    return first + Generator::scaled(bits, count);
  };
  return drawn("randint", shape, generator, from_bits, low, range);
}

Tensor randperm(int64_t count, Generator& generator) {
  return draw("randperm", {count}, generator, kCall<fill_permutations>);
}

Tensor bernoulli(const Input& probabilities, Generator& generator) {
  const OpScope scope("bernoulli", probabilities.where);
  require_floating(probabilities);
  check_all(probabilities >= 0 && probabilities <= 1, "a probability is outside [0, 1]");
  return (rand_like(probabilities, generator) < probabilities).to(probabilities.dtype());
}

Tensor dropout(const Input& x, double p, bool training, Generator& generator) {
  const OpScope scope("dropout", x.where);
  require(p >= 0 && p <= 1, "p must lie in [0, 1], and is {}", p);
  require_floating(x);
  if (!training || p == 0) return x;
  const auto threshold = static_cast<std::uint64_t>(p * 0x1p53);
  // A part of a batch takes its part of the draws that one process would make.
  std::optional<Generator> for_part;
  if (BatchShard* shard = context.shard;
      is_sharded(x) && &generator == &default_generator() && x.numel() % shard->count == 0) {
    const int64_t each = x.numel() / shard->count;
    for_part.emplace(shard->generator.take(each * shard->whole)).take(each * shard->first);
  }
  const auto factors = [&]<class T>(T kept) {
    const auto from_bits = [](std::uint64_t bits, T factor, std::uint64_t least) {
      return factor * static_cast<T>(bits >> 11 >= least);
    };
    return drawn("dropout", x.shape(), for_part ? *for_part : generator, from_bits, kept, threshold);
  };
  const double kept = p < 1 ? 1 / (1 - p) : 0;
  return x * (x.dtype() == kFloat32 ? factors(static_cast<float>(kept)) : factors(kept));
}

Tensor dropout2d(const Input& x, double p, bool training) {
  const OpScope scope("dropout2d", x.where);
  require(x.dim() >= 3, "takes [batch, channels, ...], not {}", x.shape());
  if (!training || p == 0) return dropout(x, p, false);
  const Tensor channels = ones(Shape::filled(x.dim(), 1).with(0, x.size(0)).with(1, x.size(1)), x.dtype());
  channels.impl().sharded = is_sharded(x);
  return x * dropout(channels, p);
}

Tensor multinomial(const Input& weights, int64_t count, bool replacement, Generator& generator) {
  const OpScope scope("multinomial", weights.where);
  require(weights.dim() == 1 || weights.dim() == 2, "needs one or two axes, and got {}", weights.shape());
  const Tensor exact = weights.detach().to(kFloat64);
  check_all(exact >= 0 && isfinite(exact), "a weight is negative, infinite or NaN");
  const int64_t needed = replacement ? 1 : std::max<int64_t>(count, 1);
  check_all(sum(exact > 0, -1) >= needed, "a row has fewer weights above 0 than the draws need");
  if (!replacement) {
    // The Gumbel top-k trick: the largest log-weights plus Gumbel noise are a sample without replacement.
    return topk(log(exact) - log(-log(rand_like(exact, generator) + 0x1p-55)), count).indices;
  }
  return dispatch(PickByTotals{}, cumsum(exact, -1), rand(exact.shape().with(-1, count), kFloat64, generator));
}

}  // namespace backtape
