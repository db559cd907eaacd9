#pragma once

// What a table's first rows say about its separator, header and columns.

#include <backtape/data/csv.h>

#include <vector>

namespace backtape::data {

struct TableLayout {
  char separator = ',';
  std::int64_t first_line = 1;  // of the data
  std::size_t begin = 0;        // the columns in use: an index column lies before them, and empty ones after
  std::size_t end = 0;
  std::vector<std::string> names;   // of all columns, if there is a header
  std::vector<std::size_t> labels;  // the label's column; or none; or two, for all the data to decide between
  std::vector<std::size_t> blanks;  // columns with no name and no values
  std::vector<std::string> notes;

  std::size_t width() const { return end - begin - blanks.size(); }
  /// `column 3 ("width")`.
  std::string describe(std::size_t column) const;
};

/// `label` is as in ReadOptions. `is_whole` says that the text is the entire file.
TableLayout find_layout(std::string_view text, bool is_whole, const std::string& label);

/// Whether this many columns could be the pixels of a square picture.
bool is_picture_width(std::size_t columns);

}  // namespace backtape::data
