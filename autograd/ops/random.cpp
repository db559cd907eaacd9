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

std::atomic<std::uint64_t> seed_for_new_threads = 0;
std::atomic<int64_t> threads_seeded = 0;

template <class T>
Tensor drawn(const Shape& shape, Generator& generator, const auto& from_bits) {
  Tensor result = detail::allocate(shape, dtype_of<T>);
  T* const values = detail::data<T>(result);
  const Generator stream = generator.take(result.numel());
  kernels::parallel_for(result.numel(), 4 * result.numel(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) values[i] = from_bits(stream.peek(i));
  });
  return result;
}

constinit thread_local std::optional<Generator> threads_generator;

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
    return drawn<float>(shape, generator,
                        [](std::uint64_t bits) { return static_cast<float>(static_cast<int>(bits >> 40)) * 0x1p-24F; });
  }
  return drawn<double>(shape, generator, [](std::uint64_t bits) {
    return static_cast<double>(static_cast<int64_t>(bits >> 11)) * 0x1p-53;
  });
}

Tensor rand(const Shape& shape, Generator& generator) { return rand(shape, kFloat32, generator); }
Tensor rand_like(const Input& x, Generator& generator) {
  return detail::computed_from(x, rand(x.shape(), x.dtype(), generator));
}

Tensor uniform(double low, double high, const Shape& shape, DType type, Generator& generator) {
  require(low <= high, "uniform: {} is above {}", low, high);
  Tensor result = rand(shape, type, generator);
  // The width can overflow, and rounding can reach either bound.
  const auto [least, greatest] = type == kFloat32 ? bounds_in<float>(low, high) : bounds_in<double>(low, high);
  if (least > greatest) return result.fill_(low);
  const double parts = high - low > std::numeric_limits<float>::max() ? 2 : 1;
  (result *= high / parts - low / parts) += low / parts;
  if (parts != 1) result *= parts;
  detail::map_into(result, {kernels::of(type).clamp}, result, full({}, least, type), full({}, greatest, type));
  return result;
}

Tensor randn(const Shape& shape, DType type, Generator& generator) {
  // Box and Muller's transform: a radius and an angle give two independent values.
  const int64_t count = shape.numel();
  const int64_t pairs = detail::ceil_div(count, 2);
  Tensor result = detail::allocate(shape, type);
  Generator radii = generator.take(pairs);
  Generator angles = generator.take(pairs);
  int64_t first = 0;
  do {  // a cacheful at a time
    const int64_t size = std::min<int64_t>(pairs - first, 1 << 16);
    const int64_t sines = std::min(size, count - pairs - first);
    const Tensor radius = sqrt(-2 * log(1 - rand({size}, type, radii)));
    const Tensor angle = 2 * std::numbers::pi * rand({size}, type, angles);
    detail::copy_into(detail::alias(result, {size}, {1}, first), radius * cos(angle));
    detail::copy_into(detail::alias(result, {sines}, {1}, pairs + first), slice(radius * sin(angle), 0, 0, sines));
    first += size;
  } while (first < pairs);
  return result;
}

Tensor randn(const Shape& shape, Generator& generator) { return randn(shape, kFloat32, generator); }
Tensor randn_like(const Input& x, Generator& generator) {
  return detail::computed_from(x, randn(x.shape(), x.dtype(), generator));
}

Tensor normal(double mean, double deviation, const Shape& shape, DType type, Generator& generator) {
  require(deviation >= 0, "normal: the standard deviation {} is negative", deviation);
  Tensor result = randn(shape, type, generator);
  return (result *= deviation) += mean;
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, Generator& generator) {
  int64_t range = 0;
  require(low < high && !__builtin_sub_overflow(high, low, &range), "randint: cannot draw from [{}, {})", low, high);
  return drawn<int64_t>(shape, generator, [&](std::uint64_t bits) { return low + Generator::scaled(bits, range); });
}

Tensor randperm(int64_t count, Generator& generator) {
  Tensor result = arange(count);
  auto* const values = detail::data<int64_t>(result);
  for (int64_t i = count - 1; i > 0; --i) std::swap(values[i], values[generator.below(i + 1)]);
  return result;
}

Tensor bernoulli(const Input& probabilities, Generator& generator) {
  const OpScope scope("bernoulli", probabilities.where);
  detail::require_floating(probabilities);
  require(all(probabilities >= 0 && probabilities <= 1).item<bool>(), "a probability is outside [0, 1]");
  return (rand_like(probabilities, generator) < probabilities).to(probabilities.dtype());
}

Tensor dropout(const Input& x, double p, bool training, Generator& generator) {
  const OpScope scope("dropout", x.where);
  require(p >= 0 && p <= 1, "p must lie in [0, 1], and is {}", p);
  detail::require_floating(x);
  if (!training || p == 0) return x;
  const auto threshold = static_cast<std::uint64_t>(p * 0x1p53);
  // A part of a batch takes its part of the draws that one process would make.
  std::optional<Generator> for_part;
  if (detail::Shard* shard = detail::context.shard;
      detail::is_partial(x) && &generator == &default_generator() && x.numel() % shard->count == 0) {
    const int64_t each = x.numel() / shard->count;
    for_part.emplace(shard->generator.take(each * shard->whole)).take(each * shard->first);
  }
  const auto factors = [&]<class T>(T kept) {
    return drawn<T>(x.shape(), for_part ? *for_part : generator,
                    [=](std::uint64_t bits) { return kept * static_cast<T>(bits >> 11 >= threshold); });
  };
  const double kept = p < 1 ? 1 / (1 - p) : 0;
  return x * (x.dtype() == kFloat32 ? factors(static_cast<float>(kept)) : factors(kept));
}

Tensor multinomial(const Input& weights, int64_t count, bool replacement, Generator& generator) {
  const OpScope scope("multinomial", weights.where);
  require(weights.dim() == 1 || weights.dim() == 2, "needs one or two axes, and got {}", weights.shape());
  const Tensor exact = weights.detach().to(kFloat64);
  require(all(exact >= 0 && isfinite(exact)).item<bool>(), "a weight is negative, infinite or NaN");
  const int64_t needed = replacement ? 1 : std::max<int64_t>(count, 1);
  require(all(sum(exact > 0, -1) >= needed).item<bool>(), "a row of {} has fewer than {} weights above 0",
          weights.shape(), needed);
  if (!replacement) {
    // Each index runs a race at the rate of its weight; the first to finish are a sample.
    return topk(log(exact) - log(-log(rand_like(exact, generator) + 0x1p-55)), count).indices;
  }
  const Tensor totals = detail::row_major(cumsum(exact, -1));
  Tensor result = detail::allocate(weights.shape().with(weights.dim() - 1, count), kInt64);
  for (int64_t i = 0; i < result.numel(); ++i) {
    const std::span row(detail::data<double>(totals) + i / count * weights.size(-1),
                        static_cast<size_t>(weights.size(-1)));
    const double target = std::min(generator.uniform() * row.back(), std::nextafter(row.back(), 0.0));
    detail::data<int64_t>(result)[i] = std::ranges::upper_bound(row, target) - row.begin();
  }
  return result;
}

}  // namespace backtape
