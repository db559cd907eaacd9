#pragma once

// Finds and reads a dataset in the forms that docs/data.md lists.

#include <backtape/data/formats/examples.h>
#include <backtape/data/path.h>

namespace backtape::data {

/// The test set is read by the training set's schema, and both have the same classes.
/// `test` is empty if the files hold no labelled test set.
struct Splits {
  Examples train{};
  Examples test{};
};

/// Reads a folder or a file.
Splits read_dataset(const Path& path, const ReadOptions& options = {});

/// Reads one table or array, with or without labels.
Examples read_examples(const Path& path, const ReadOptions& options = {});

}  // namespace backtape::data
