#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace backtape {
namespace {

std::atomic<std::uint64_t> seed_for_new_threads = 0;
std::atomic<int64_t> threads_seeded = 0;

Generator generator_for_new_thread() {
  const int64_t earlier_threads = threads_seeded++;
  const Generator seeded(seed_for_new_threads);
  return earlier_threads == 0 ? seeded : Generator(~seeded.peek(earlier_threads));
}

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

}  // namespace

Generator& default_generator() {
  static thread_local Generator generator = generator_for_new_thread();
  return generator;
}

void manual_seed(std::uint64_t seed) {
  default_generator() = Generator(seed);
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
Tensor rand_like(const Input& x, Generator& generator) { return rand(x.shape(), x.dtype(), generator); }

Tensor uniform(double low, double high, const Shape& shape, DType type, Generator& generator) {
  require(low <= high, "uniform: {} is above {}", low, high);
  return rand(shape, type, generator) * (high - low) + low;
}

Tensor randn(const Shape& shape, DType type, Generator& generator) {
  // Box and Muller's transform: a radius and an angle give two independent values.
  const int64_t count = shape.numel();
  const int64_t pairs = detail::ceil_div(count, 2);
  const Tensor radius = sqrt(-2 * log(1 - rand({pairs}, type, generator)));
  const Tensor angle = 2 * std::numbers::pi * rand({pairs}, type, generator);
  Tensor result = detail::allocate(shape, type);
  detail::copy_into(detail::alias(result, {pairs}, {1}), radius * cos(angle));
  detail::copy_into(detail::alias(result, {count - pairs}, {1}, pairs),
                    slice(radius * sin(angle), 0, 0, count - pairs));
  return result;
}

Tensor randn(const Shape& shape, Generator& generator) { return randn(shape, kFloat32, generator); }
Tensor randn_like(const Input& x, Generator& generator) { return randn(x.shape(), x.dtype(), generator); }

Tensor normal(double mean, double deviation, const Shape& shape, DType type, Generator& generator) {
  require(deviation >= 0, "normal: the standard deviation {} is negative", deviation);
  return randn(shape, type, generator) * deviation + mean;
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
  const auto factors = [&]<class T>(T kept) {
    return drawn<T>(x.shape(), generator,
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
