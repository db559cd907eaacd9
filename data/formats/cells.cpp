#include <backtape/autograd/error.h>
#include <backtape/data/formats/cells.h>
#include <backtape/data/formats/text.h>

#include <fast_float/fast_float.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace backtape::data {
namespace {

std::optional<double> parse_ungrouped(std::string_view cell, char mark) {
  if (cell.starts_with('+')) cell.remove_prefix(1);
  double value = 0;
  const char* const begin = cell.data();
  const char* const end = begin + cell.size();
  const auto result = fast_float::from_chars_advanced(
      begin, end, value, fast_float::parse_options(fast_float::chars_format::general, mark));
  return result.ec == std::errc() && result.ptr == end && !std::isnan(value) ? std::optional(value) : std::nullopt;
}

}  // namespace

std::optional<double> parse_number(std::string_view cell, char mark) {
  if (const auto number = parse_ungrouped(cell, mark)) return number;
  const char group = mark == '.' ? ',' : '.';
  const size_t start = cell.find_first_not_of("+-");
  const size_t first = cell.find(group);
  const size_t end = std::min(cell.find(mark), cell.size());
  if (first >= end || first == start || first > start + 3 || cell[start] == '0' || (end - first) % 4 != 0) return {};
  std::string digits;
  for (size_t i = 0; i < cell.size(); ++i) {
    const bool groups = i >= first && i < end && (i - first) % 4 == 0;
    if (groups != (cell[i] == group) || std::isalpha(static_cast<unsigned char>(cell[i])) != 0) return {};
    if (!groups) digits += cell[i];
  }
  return parse_ungrouped(digits, mark);
}

std::optional<double> parse_number(std::string_view cell) {
  for (const char mark : {'.', ','}) {
    if (const auto number = parse_number(cell, mark)) return number;
  }
  const std::string word = lower_case(cell.substr(0, 6));
  if (word == "true" || word == "false") return word == "true" ? 1 : 0;
  return std::nullopt;
}

bool is_missing(std::string_view cell, bool among_numbers) {
  static constexpr std::string_view kAnywhere[] = {"", "?", "NA", "N/A", "n/a", "NaN", "nan", "#N/A", "<NA>", "NULL"};
  static constexpr std::string_view kAmongNumbers[] = {"na", "n/a", "nan", "-nan", "none", "null", "-", "--", "."};
  return std::ranges::count(kAnywhere, cell) > 0 ||
         (among_numbers && std::ranges::count(kAmongNumbers, lower_case(cell.substr(0, 5))) > 0);
}

[[gnu::flatten]] double DecimalMark::parse(std::string_view cell, int64_t line) {
  double value = 0;
  const char* const begin = cell.data();
  const auto [end, error] = fast_float::from_chars(begin, begin + cell.size(), value);
  const bool is_plain = error == std::errc() && end == begin + cell.size();
  if (is_plain && (!point_.sure.empty() || cell.find('.') == std::string_view::npos)) return value;
  return weigh(cell, line).value_or(NAN);
}

/// Notes what the number shows about the mark.
[[gnu::noinline]] std::optional<double> DecimalMark::weigh(std::string_view cell, int64_t line) {
  const auto plain = parse_ungrouped(cell, '.');
  if (plain && cell.find('.') == std::string_view::npos) return plain;
  const auto by_point = parse_number(cell, '.');
  const auto by_comma = parse_number(cell, ',');
  if (!by_point && !by_comma) return parse_number(cell);
  const bool is_doubtful = by_point && by_comma;
  std::string& example = is_doubtful ? (plain ? point_ : comma_).doubtful : (by_point ? point_ : comma_).sure;
  if (example.empty()) example = fmt::format("\"{}\" on line {}", cell.substr(0, 40), line);
  points_group_ |= !by_point && cell.find('.') != std::string_view::npos;
  return by_point && (!by_comma || assumed_ == '.') ? by_point : by_comma;
}

bool DecimalMark::settle() {
  const std::string& point = point_.sure.empty() && !points_group_ ? point_.doubtful : point_.sure;
  require(point.empty() || comma_.sure.empty(),
          "its numbers have both points and commas as decimal marks, as in {} and {}", point, comma_.sure);
  require(comma_.doubtful.empty() || !point_.sure.empty() || !comma_.sure.empty(),
          "{} could have a decimal comma or a thousands separator; save the numbers without separators",
          comma_.doubtful);
  const char mark = comma_.sure.empty() ? '.' : ',';
  return std::exchange(assumed_, mark) == mark || (point_.doubtful.empty() && comma_.doubtful.empty());
}

}  // namespace backtape::data
