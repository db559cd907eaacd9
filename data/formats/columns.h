#pragma once

// A CSV or TSV file as columns by name, with nothing guessed about what they mean.

#include <backtape/autograd/tensor.h>
#include <backtape/data/path.h>

#include <map>
#include <optional>

namespace backtape::data {

class Table {
 public:
  struct Column {
    std::string name;  ///< Without a header, its place from "0".
    bool is_text = false;
    std::vector<std::string> categories{};  ///< Each text once, sorted.
    std::vector<std::int32_t> codes{};      ///< Each row's category, or −1 if the cell is missing.
    int64_t place = 0;                      ///< In the file, from 0.
    std::string first_gap{};                ///< The first missing cell and its line, for messages.
  };

  /// The number of rows.
  int64_t size() const { return size_; }
  const std::vector<Column>& columns() const { return columns_; }
  std::vector<std::string> names() const;
  const Column& column(std::string_view name) const { return columns_[find(name)]; }

  /// float64 [rows], with NaN for missing cells. Text is refused.
  Tensor operator[](std::string_view name) const;
  /// The same as [rows, names].
  Tensor numbers(const std::vector<std::string>& names) const;
  /// int64 [rows]: a text column's categories by number, with −1 for missing cells.
  Tensor codes(std::string_view name) const;

  /// Columns of numbers by their places in `columns()`: as uint8 if every number of the table is a byte.
  Tensor gather(const std::vector<size_t>& columns) const;
  /// Where a row stands in the file.
  int64_t line(int64_t row) const;

 private:
  friend class TableParser;
  size_t find(std::string_view name) const;

  int64_t size_ = 0;
  std::vector<Column> columns_;
  std::vector<size_t> by_name_;
  std::vector<int64_t> slots_;  // each column's place in a row of numbers
  std::vector<std::uint8_t> bytes_;
  std::vector<double> reals_;                       // in place of the bytes, once a number is none
  std::vector<std::pair<int64_t, int64_t>> lines_;  // a row and its line, wherever lines were skipped
};

/// What the file alone may leave open.
struct CsvOptions {
  std::optional<bool> header{};     ///< By default, detected.
  std::vector<std::string> text{};  ///< Columns to keep as text though they look like numbers, such as postcodes.
};

/// Plain, gzipped or zipped. A column is text if any of its cells is neither a number nor missing.
Table read_csv(const Path& path, const CsvOptions& options = {});

}  // namespace backtape::data
