#pragma once

// What a table's first rows say about its separator, header and columns.

#include <backtape/data/formats/columns.h>
#include <backtape/data/formats/csv.h>
#include <backtape/data/formats/text.h>

namespace backtape::data {

struct TableLayout {
  char separator = ',';
  int64_t first_line = 1;  // of the data
  bool has_header = false;
  bool counts_rows = false;            // the first column runs 0, 1, 2 or 1, 2, 3
  std::vector<Table::Column> columns;  // without their cells
  std::vector<std::string> first_row;
  std::vector<size_t> blanks;  // places in the file with no name and no values
  std::vector<std::string> notes;

  /// The column of this name, in any letter case unless that tells two apart. Throws if there is not one.
  size_t find(std::string_view name) const;
  /// `column 3 ("width")`.
  std::string describe(size_t column) const;
};

TableLayout find_layout(TextFile& file, std::optional<bool> header = {});

Table read_columns(TextFile& file, TableLayout layout);

/// Whether a header's cell is one of the usual names for a column of labels.
bool is_label_name(std::string_view name);

}  // namespace backtape::data
