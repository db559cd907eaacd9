#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// A stream of random numbers (SplitMix64) that is the same with every compiler and thread count.
/// Copy it, or keep its `state()`, to come back to a place in the stream.
class Generator {
 public:
  explicit Generator(std::uint64_t seed = 0) : state_(scrambled(seed)) {}
  /// One of a seed's numbered streams, which are independent. Stream 0 is `Generator(seed)`.
  Generator(std::uint64_t seed, int64_t stream) : Generator(stream == 0 ? seed : ~Generator(seed).peek(stream)) {}

  Generator(const Generator& other) : state_(other.state_) {}
  Generator& operator=(const Generator& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    state_ = other.state_;
    return *this;
  }
  ~Generator() = default;

  /// The place in the stream.
  std::uint64_t state() const { return state_; }
  void set_state(std::uint64_t state) { state_ = state; }

  /// The next 64 random bits.
  std::uint64_t operator()() { return take(1).peek(0); }
  /// An integer from 0 up to but not including `bound`.
  int64_t below(int64_t bound) { return scaled((*this)(), bound); }
  /// A number in [0, 1).
  double uniform() { return static_cast<double>((*this)() >> 11) * 0x1p-53; }

  /// Skips `count` draws, and returns the generator as it was, for threads to `peek` into.
  Generator take(int64_t count) {
    const Generator before = *this;
    state_ += static_cast<std::uint64_t>(count) * kStep;
    return before;
  }
  /// The bits that the draw `ahead` places from here would give.
  std::uint64_t peek(int64_t ahead) const { return scrambled(state_ + static_cast<std::uint64_t>(ahead + 1) * kStep); }
  /// Maps 64 random bits onto [0, bound).
  static int64_t scaled(std::uint64_t bits, int64_t bound) {
    return static_cast<int64_t>(
        __extension__ static_cast<unsigned __int128>(bits) * static_cast<std::uint64_t>(bound) >> 64);
  }
  /// For backtape's own use: it tells whether the generator was made inside a transform.
  std::uint64_t birth() const { return birth_; }

 private:
  static constexpr std::uint64_t kStep = 0x9E3779B97F4A7C15;
  static constexpr std::uint64_t scrambled(std::uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  std::uint64_t state_;
  std::uint64_t birth_ = detail::context.last_storage_id;
};

/// The calling thread's generator. Each thread has its own stream, so threads never disturb each other.
Generator& default_generator();

/// Seeds the calling thread's generator. Threads that have not drawn a number yet take the seed's other streams,
/// in the order of their first draws.
void manual_seed(std::uint64_t seed);
/// Gives the calling thread, and no other, a numbered stream. Threads that each name one draw the same in every run.
void manual_seed(std::uint64_t seed, int64_t stream);

/// Uniform in [0, 1).
Tensor rand(const Shape& shape, DType type = kFloat32, Generator& generator = default_generator());
Tensor rand(const Shape& shape, Generator& generator);
Tensor rand_like(const Input& x, Generator& generator = default_generator());
/// Uniform in [low, high).
Tensor uniform(double low, double high, const Shape& shape, DType type = kFloat32,
               Generator& generator = default_generator());

/// Standard normal.
Tensor randn(const Shape& shape, DType type = kFloat32, Generator& generator = default_generator());
Tensor randn(const Shape& shape, Generator& generator);
Tensor randn_like(const Input& x, Generator& generator = default_generator());
/// Normal, with the given mean and standard deviation.
Tensor normal(double mean, double deviation, const Shape& shape, DType type = kFloat32,
              Generator& generator = default_generator());

/// int64 from `low` up to but not including `high`.
Tensor randint(int64_t low, int64_t high, const Shape& shape, Generator& generator = default_generator());

/// 0 to count − 1 in random order.
Tensor randperm(int64_t count, Generator& generator = default_generator());

/// 1 with each element's probability, else 0.
Tensor bernoulli(const Input& probabilities, Generator& generator = default_generator());

/// Zeroes each element with probability p, and scales the others by 1 / (1 − p).
Tensor dropout(const Input& x, double p = 0.5, bool training = true, Generator& generator = default_generator());
/// The same for whole channels of [batch, channels, ...].
Tensor dropout2d(const Input& x, double p = 0.5, bool training = true);
Tensor dropout(const Input& x, std::same_as<bool> auto training) = delete;  // p comes first
/// `count` indices from each row of weights, which need not sum to 1.
Tensor multinomial(const Input& weights, int64_t count, bool replacement = false,
                   Generator& generator = default_generator());

}  // namespace backtape
