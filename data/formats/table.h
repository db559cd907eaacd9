#pragma once

// Labelled examples from a table, as docs/data.md describes it.

#include <backtape/data/formats/columns.h>
#include <backtape/data/formats/examples.h>

namespace backtape::data {

/// `label` is the label's column: its name, "first", "last" or "none". By default it is detected, and a table that
/// is only the pixels of square pictures has none.
Examples read_table(const Path& path, const std::string& label = {});
Examples read_table_as(const Path& path, const ReadOptions& options);

/// The same for text in memory.
Examples parse_table(std::string_view text, const std::string& label = {});

/// The labels in a file of their own, such as y_train.csv, for these examples.
Labels read_table_labels(const Path& path, const Examples& examples);

}  // namespace backtape::data
