#pragma once

// Finds and reads a dataset in the forms that docs/data.md lists.

#include <backtape/data/examples.h>
#include <backtape/data/path.h>

namespace backtape::data {

struct ReadOptions {
  std::string label{};     ///< A table's label column: its name, "first" or "last". By default, detected.
  bool test_only = false;  ///< Skip the training set if there is a test set.
};

/// Both sets have the same classes. `test` is empty if the files hold no labelled test set.
struct Splits {
  Examples train{};
  Examples test{};
};

/// Reads a folder or a file.
Splits read_dataset(const Path& path, const ReadOptions& options = {});

}  // namespace backtape::data
