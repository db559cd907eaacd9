#pragma once

// Which of a table's columns holds the labels, and what they are.

#include <backtape/data/formats/examples.h>
#include <backtape/data/formats/table_layout.h>

namespace backtape::data {

/// The label's column; or none; or several, for all the data to decide between. `first` is 1 after an index.
std::vector<size_t> label_candidates(const TableLayout& layout, size_t first, const ReadOptions& options);

/// Throws if the data does not decide.
size_t choose_label(const Table& table, const TableLayout& layout, const std::vector<size_t>& candidates);

Labels labels_in(const Table& table, size_t column);

}  // namespace backtape::data
