#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape::data {

/// Inputs and targets, one example a row. `y` may be undefined.
struct Batch {
  Tensor x;
  Tensor y;
};

/// A numbered set of examples. For your own, give a size and a function: `Dataset(count, fetch)`.
class Dataset {
 public:
  /// Assembles the examples that an int64 vector numbers.
  using Fetch = std::function<Batch(const Tensor& rows)>;

  struct Options {
    double scale = 1;        ///< Multiplies x as it is fetched: 1.0 / 255 for pixels in 0–1.
    DType dtype = kFloat32;  ///< What uint8 inputs become. They stay bytes until then.
  };

  Dataset(int64_t size, Fetch fetch);
  /// The rows of two tensors, which are not copied.
  Dataset(const Tensor& x, const Tensor& y, Options options);
  explicit Dataset(const Tensor& x, const Tensor& y = {});

  /// The number of examples, and those that an int64 vector numbers.
  int64_t size() const { return size_; }
  Batch get(const Tensor& rows) const { return fetch_(rows); }
  /// The examples that an int64 vector numbers, without a copy.
  Dataset subset(const Tensor& rows) const;

 private:
  int64_t size_;
  Fetch fetch_;
};

/// The numbers of a seeded random `fraction` of `count` examples (at least one), and of the rest.
struct HoldOut {
  HoldOut(int64_t count, double fraction, std::uint64_t seed);

  Tensor kept;
  Tensor held_out;
};

}  // namespace backtape::data
