#pragma once

// How a table's columns become numbers.

#include <backtape/data/formats/examples.h>
#include <backtape/data/formats/table_layout.h>

namespace backtape::data {

/// For each of the schema's columns, its place in a table; kAbsent for one that is left out and not there.
using ColumnMap = std::vector<size_t>;
inline constexpr size_t kAbsent = SIZE_MAX;

struct TableFeatures {
  const Table& table;
  const TableLayout& layout;
  const ColumnMap& columns;
  std::vector<std::string>& notes;

  /// Chooses the columns to leave out, and the categories of the text that stays.
  void decide(Schema& schema) const;
  /// Numbers first, then a column of 0 and 1 for each category.
  Tensor encode(const Schema& schema, bool keeps_missing) const;
  /// The column's cells as text, if each row has its own; or nothing.
  std::vector<std::string> ids(size_t column) const;
};

/// The names of what `encode` gives.
std::vector<std::string> feature_names(const Schema& schema);

/// A text column's cells, with "" for missing ones.
std::vector<std::string> texts_of(const Table::Column& column);
bool is_all_missing(const Table& table, size_t column);

}  // namespace backtape::data
