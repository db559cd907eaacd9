#pragma once

// Labelled examples in one form, whatever kind of file they came from.

#include <backtape/autograd/tensor.h>

#include <string>

namespace backtape::data {

/// Each example's class.
struct Labels {
  Tensor indices{};                    ///< int64, into `classes`. Undefined if there are no labels.
  std::vector<std::string> classes{};  ///< Each name once: numbers by value, then text.
};

/// A set of examples, held in memory.
struct Examples {
  /// Pictures: [count, height, width], from 0 to 255, as uint8 unless they have finer shades.
  /// Anything else: float32 [count, features].
  Tensor inputs{};
  Labels labels{};
  std::vector<std::string> columns{};  ///< The features' names, from a table's header.
  std::vector<std::string> notes{};    ///< What the reader decided, for the user to see.

  int64_t size() const { return inputs.defined() ? inputs.size(0) : 0; }
  bool are_pictures() const { return inputs.dim() == 3; }
  /// A copy of the examples that an int64 vector numbers.
  Examples select(const Tensor& rows) const;
};

/// An array of one example a row, in the form of `Examples::inputs`. Rows count as pictures if they are,
/// or fill, a grid of at least 8 × 8 whose values are whole numbers up to 255, or lie between 0 and 1.
Tensor as_inputs(const Tensor& array);

/// Labels from a vector or column of whole numbers, from one-hot rows, from rows of UTF-8, or from QMNIST's eight
/// columns.
Labels as_labels(const Tensor& array);

/// The same labels, numbered by other classes. Throws if one in use is not among them.
Labels renumbered(const Labels& labels, const std::vector<std::string>& classes);

/// Each name once, in the order of `Labels::classes`.
std::vector<std::string> sorted_classes(std::vector<std::string> names);

}  // namespace backtape::data
