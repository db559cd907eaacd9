#pragma once

// Finds and reads a dataset in the forms that docs/data.md lists.

#include <backtape/data/examples.h>
#include <backtape/data/path.h>

namespace backtape::data {

/// What the files alone may leave open.
struct ReadOptions {
  std::string label{};     ///< A table's label column: its name, "first" or "last". By default, detected.
  bool test_only = false;  ///< Skip the training set if there is a test set.
  Shape picture_size{};    ///< For folders of pictures. By default the first one's, or 64 × 64 if that is large.
  int64_t features = 0;    ///< If known, how many each example has. A table with no column more is unlabelled.
};

/// Both sets have the same classes. `test` is empty if the files hold no labelled test set.
struct Splits {
  Examples train{};
  Examples test{};
};

/// Reads a folder or a file.
Splits read_dataset(const Path& path, const ReadOptions& options = {});

/// Reads one table or array, with or without labels.
Examples read_examples(const Path& path, const ReadOptions& options = {});

}  // namespace backtape::data
