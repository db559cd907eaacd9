#pragma once

// The classes of examples.

#include <backtape/autograd/tensor.h>

#include <string>

namespace backtape::data {

inline constexpr std::size_t kMaxClasses = 100'000;

/// Each example's class.
struct Labels {
  Tensor indices{};                    ///< int64, into `classes`. Undefined if there are no labels.
  std::vector<std::string> classes{};  ///< Each name once: numbers by value, then text.
};

/// Labels from a vector or column of whole numbers, from one-hot rows, from rows of UTF-8, or from QMNIST's eight
/// columns.
Labels as_labels(const Tensor& array);

/// The same labels, numbered by other classes. Throws if one in use is not among them.
Labels renumbered(const Labels& labels, const std::vector<std::string>& classes);

/// Each name once, in the order of `Labels::classes`.
std::vector<std::string> sorted_classes(std::vector<std::string> names);

/// What the spellings of one name share, as do "Yes" and "yes.", or "1" and "1.0". Single letters keep their case.
std::string spelling_key(std::string_view name);

/// Gives each name the spelling that it has among the known ones, and adds a note for each change.
void respell(std::vector<std::string>& names, const std::vector<std::string>& known, std::vector<std::string>& notes);

}  // namespace backtape::data
