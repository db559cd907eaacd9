#pragma once

// Labelled examples in one form, whatever kind of file they came from.

#include <backtape/data/formats/labels.h>

#include <functional>
#include <map>
#include <optional>
#include <set>

namespace backtape::data {

/// All that was decided from a training set. Any other set is read by it.
struct Schema {
  /// Of one example: {features}, {height, width} for grey, or {3, height, width}.
  std::vector<int64_t> shape{};
  double white = 0;            ///< The stored value of a white pixel, or 0 to take 1 or 255 as each file suggests.
  bool has_dim_files = false;  ///< Whether that holds for picture files too.
  std::vector<std::string> classes{};

  std::string label{};       ///< A table's label column by name, if it has a header.
  int64_t label_place = -1;  ///< And by place, not counting an index.
  bool has_index = false;
  int64_t width = 0;                   ///< How many other columns it has.
  std::vector<std::string> columns{};  ///< Their names, if it has a header.
  std::set<int64_t> left_out{};        ///< By their places among those.
  std::map<int64_t, std::vector<std::string>> categories{};
};

/// A set of examples, held in memory.
struct Examples {
  /// Pictures: [count, height, width] or [count, 3, height, width], from 0 to 255, as uint8 unless they have finer
  /// shades. Anything else: [count, features].
  Tensor inputs{};
  Labels labels{};
  std::vector<std::string> columns{};  ///< The features' names, from a table's header.
  std::vector<std::string> notes{};    ///< What the reader decided, for the user to see.
  std::vector<std::string> ids{};      ///< From a table's column of ids, if it has one.
  Schema schema{};

  int64_t size() const { return inputs.defined() ? inputs.size(0) : 0; }
  bool are_pictures() const { return inputs.dim() >= 3; }
  /// A copy of the examples that an int64 vector numbers, without notes and ids.
  Examples select(const Tensor& rows) const;
};

enum class Form : std::uint8_t { Detect, Features, Pictures, GreyPictures };

/// What the files alone may leave open.
struct ReadOptions {
  std::string label{};     ///< A table's label column: its name, "first", "last" or "none". By default, detected.
  bool test_only = false;  ///< Skip the training set if there is a test set.
  Shape picture_size{};    ///< For folders of pictures. By default the first one's, or 64 × 64 if that is large.
  int64_t features = 0;    ///< If known, how many each example has. A table with no column more is unlabelled.
  std::vector<std::string> ignore{};  ///< A table's columns to leave out: names or, without a header, places from 1.
  Form form = Form::Detect;
  /// Features come as float64, with NaN for a table's missing numbers. Otherwise as float32, and none may be missing.
  bool exact = false;
  bool skip_labels = false;
  std::optional<Schema> schema{};  ///< Read as a training set was read, and decide nothing.
  std::function<void(int64_t done, int64_t all)> on_progress{};  ///< Called while pictures are decoded.
};

/// Unlabelled examples from an array of one a row, as docs/data.md describes it.
Examples as_examples(const Tensor& array, const ReadOptions& options = {});
inline Tensor as_inputs(const Tensor& array) { return as_examples(array).inputs; }

/// Whether this many numbers could be the pixels of a square picture.
bool is_picture_width(std::size_t numbers);

}  // namespace backtape::data
