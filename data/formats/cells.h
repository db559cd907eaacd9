#pragma once

// What the text in a table's cell stands for.

#include <cstdint>
#include <optional>
#include <string>

namespace backtape::data {

/// A number whose decimal mark is `mark`, a point or a comma. The other may group its thousands.
std::optional<double> parse_number(std::string_view cell, char mark);

/// A number with either mark; "true" and "false" count as 1 and 0.
std::optional<double> parse_number(std::string_view cell);

/// Whether the cell is empty, or a mark such as NA or ?. Words that could name a class are marks only among numbers.
bool is_missing(std::string_view cell, bool among_numbers);

/// Finds a table's decimal mark from all its numbers, since 1,234 alone can mean two things.
class DecimalMark {
 public:
  /// NaN if the cell is no number. Doubtful ones are read by the mark assumed so far.
  double parse(std::string_view cell, std::int64_t line);
  /// Returns whether that assumption held; if not, the table must be read again. Throws if the mark is in doubt.
  bool settle();

 private:
  std::optional<double> weigh(std::string_view cell, std::int64_t line);

  struct Evidence {
    std::string sure;      // the first number that needs this mark
    std::string doubtful;  // the first in which it could as well group thousands
  };

  char assumed_ = '.';
  Evidence point_;
  Evidence comma_;
  bool points_group_ = false;
};

}  // namespace backtape::data
