#pragma once

// The cells of CSV text.

#include <backtape/autograd/error.h>
#include <backtape/data/formats/cells.h>

#include <functional>
#include <memory>
#include <span>
#include <string>

struct csv_parser;

namespace backtape::data {

inline constexpr std::size_t kMaxRowBytes = std::size_t{16} << 20;
inline constexpr std::size_t kMaxColumns = std::size_t{1} << 20;

using Cells = std::span<const std::string_view>;

/// Takes text piece by piece, and calls `visit(cells, line)` for each row that is not blank.
class CsvSplitter {
 public:
  using Visit = std::function<void(Cells cells, std::int64_t line)>;

  /// A run of spaces is one separator.
  CsvSplitter(char separator, Visit visit);
  void feed(std::string_view text);
  void finish();

 private:
  void add_cell(const char* text, std::size_t size);
  void end_row(int terminator);
  void check(bool well_formed) const;
  static void on_cell(void* text, std::size_t size, void* self) noexcept;
  static void on_row(int terminator, void* self) noexcept;

  std::unique_ptr<csv_parser, void (*)(csv_parser*)> parser_;
  Visit visit_;
  bool skips_empty_;
  std::unique_ptr<char[]> text_;  // of the row so far
  std::size_t used_ = 0;
  std::vector<std::string_view> cells_;
  std::int64_t line_ = 1;
  bool after_return_ = false;
  std::exception_ptr error_;  // it cannot pass through the C library
};

/// The text as one cell that a spreadsheet will neither split nor run as a formula.
std::string csv_cell(std::string_view text);

}  // namespace backtape::data
