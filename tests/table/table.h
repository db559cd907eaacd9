#pragma once

// The one table of ops, which drives their tests, their PyTorch fixtures and their benchmarks.

#include <backtape/backtape.h>

namespace backtape::table {

struct Row {
  std::string name;
  /// A word for each input. Its letters (r, c, k) and digits are the sizes of its axes, and "_" has none.
  /// Then may follow: "+" positive, "~" inside ±1, "%" between 0 and 1 without a gradient, "?" bool, "<c" indices below
  /// c.
  std::string inputs;
  /// PyTorch's version, on x, y, z, w and v.
  std::string torch;
  Tensor (*run)(const Tensors& inputs);
};

const std::vector<Row>& rows();

/// Uniform random values, which the fixture script draws alike.
struct Draw {
  Shape shape;
  double low = -2;
  double high = 2;
  char kind = 'f';  // f with a gradient, % without, ? bool, < integer

  Tensor make(std::uint64_t seed, DType type = kFloat64) const;
};

struct Sizes {
  int64_t r;
  int64_t c;
  int64_t k;
};

/// Sizes that give the first input about r × c elements, even if it has three long axes.
Sizes for_benchmark(const Row& row, Sizes sizes);

std::vector<Draw> draws_for(const Row& row, Sizes sizes);
Tensors make_inputs(const std::vector<Draw>& draws, DType type);

/// One set of shapes for a row, good or bad.
struct Case {
  std::string name;
  std::vector<Draw> draws;
};

/// The first is small enough for finite differences, and the last is large enough for threads.
std::vector<Case> cases_of(const Row& row);

}  // namespace backtape::table
