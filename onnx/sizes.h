#pragma once

// Finds how numbers and constants follow the free axes, and computes them in the graph.

#include <backtape/onnx/graph.h>

#include <valarray>

namespace backtape::onnx {

/// A number as it is in each probe.
using Samples = std::valarray<double>;
using SampledShape = std::vector<Samples>;

inline bool is_fixed(const Samples& x) { return x.min() == x.max() || std::isnan(x[0]); }
inline bool are_same(const Samples& a, const Samples& b) { return std::ranges::equal(a, b); }
inline bool are_same(const SampledShape& a, const SampledShape& b) {
  return std::ranges::equal(a, b, [](const Samples& x, const Samples& y) { return are_same(x, y); });
}
/// Throws unless it is fixed.
double fixed(const Samples& x);

class Sizes {
 public:
  explicit Sizes(Graph& graph) : graph_(graph) {}

  /// From now on, numbers can be computed from the sizes of x.
  void note(const Value& x, const SampledShape& shape);

  // These throw if they find no rule that fits every probe.
  Value number(const Samples& x, DType type = kInt64);
  Value list(const SampledShape& sizes);
  /// A tensor that is all one number, evenly spaced numbers, or the identity.
  Value pattern(const Tensors& in_each_probe);

  Value reshaped(const Value& x, SampledShape shape);

 private:
  struct Known {
    Samples size;
    Value tensor;
    int64_t axis;
  };

  const Known* find(const Samples& size) const;
  /// As a linear function of a known size, times up to `factors` others.
  std::optional<Value> integer(const Samples& x, int factors);
  /// As a multiple of a power of a known size, or of one next to it.
  std::optional<Value> real(const Samples& x, DType type);

  Graph& graph_;
  std::vector<Known> known_;
};

}  // namespace backtape::onnx
