#include <backtape/data/table_layout.h>
#include <backtape/data/text.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace backtape::data {
namespace {

constexpr size_t kSampleRows = 100;
constexpr size_t kSampleCells = size_t{2} << 20;

struct SampleRow {
  int64_t line;
  std::vector<std::string> cells;  // without empty ones at the end

  std::string_view at(size_t column) const { return column < cells.size() ? cells[column] : std::string_view(); }
  int64_t numbers() const {
    return std::ranges::count_if(cells, [](const std::string& cell) { return parse_number(cell).has_value(); });
  }
  size_t filled() const { return cells.size() - std::ranges::count(cells, ""); }
};

struct Sample {
  Sample(std::string_view text, bool is_whole, char cell_separator) : separator(cell_separator) {
    size_t cells = 0;
    CsvSplitter splitter(
        separator,
        [&](Cells row, int64_t line) {
          while (row.back().empty()) row = row.first(row.size() - 1);
          cells += row.size();
          if (rows.size() < kSampleRows && cells <= kSampleCells) rows.push_back({line, {row.begin(), row.end()}});
        },
        text.size());
    try {
      for (size_t at = 0; at < text.size() && rows.size() < kSampleRows; at += 65536)
        splitter.feed(text.substr(at, 65536));
      if (is_whole && rows.size() < kSampleRows) splitter.finish();
    } catch (const Error& error) {
      fault = error.what();  // with a wrong separator, quotes seem stray
    }
    std::map<size_t, int64_t> numbers_by_width;
    for (const SampleRow& row : rows) {
      if (row.cells.size() > 1) numbers_by_width[row.cells.size()] += row.numbers();
    }
    for (const auto& [columns, count] : numbers_by_width) {
      if (count >= numbers) std::tie(width, numbers) = std::pair(columns, count);
    }
  }

  /// Whether most of the later rows have a number in this column.
  bool is_numeric(size_t column) const {
    const auto later = std::span(rows).subspan(rows.size() / 2);
    return 2 * std::ranges::count_if(later,
                                     [&](const SampleRow& row) { return parse_number(row.at(column)).has_value(); }) >=
           std::ssize(later);
  }

  char separator;
  std::vector<SampleRow> rows;
  size_t width = 0;
  size_t filled = 0;    // of those columns
  int64_t numbers = 0;  // in the rows of that width
  std::string fault;
};

/// Lower is likelier; names that are not a label's come last.
constexpr std::string_view kLabelNames[] = {"label",   "labels",  "class",    "target",  "digit",
                                            "species", "variety", "category", "outcome", "y"};
size_t label_rank(std::string_view name) {
  return std::ranges::find(kLabelNames, lower_case(name)) - std::begin(kLabelNames);
}

/// pandas names the columns of a plain array 0, 1, 2 and so on.
bool counts_columns(const SampleRow& row) {
  const size_t first = std::ranges::find(row.cells, "0") - row.cells.begin();
  size_t count = 0;
  while (row.at(first + count) == std::to_string(count)) ++count;
  return count >= 3 && static_cast<int64_t>(count) == row.numbers() && count + 2 >= row.cells.size();
}

/// The first row that is neither a title nor a header. A damaged row counts, so that it is reported.
size_t find_first_data_row(const Sample& sample, const std::vector<size_t>& text_columns) {
  const bool has_fractions = std::ranges::any_of(
      sample.rows, [](const SampleRow& row) { return row.cells[0].find_first_of(".,") != std::string::npos; });
  bool after_header = false;
  for (size_t i = 0; i < sample.rows.size(); ++i) {
    const SampleRow& row = sample.rows[i];
    const bool names_label = std::ranges::any_of(row.cells, [](const std::string& cell) {
      return cell.size() > 1 && label_rank(cell) < std::size(kLabelNames);
    });
    if (after_header && !names_label) return i;
    const bool starts_with_number = parse_number(row.cells[0]).has_value();
    if (row.filled() <= 2 && row.filled() < sample.filled && !starts_with_number && !names_label) continue;  // a title

    const bool counts =
        counts_columns(row) && (row.numbers() > 8 || row.numbers() < std::ssize(row.cells) || has_fractions);
    const bool has_numbers = 2 * row.numbers() >= static_cast<int64_t>(sample.filled - text_columns.size()) ||
                             (row.numbers() > 1 && starts_with_number);
    const bool has_known_class =
        text_columns.size() == 1 && !row.at(text_columns[0]).empty() &&
        std::ranges::any_of(std::span(sample.rows).subspan(i + 1), [&](const SampleRow& later) {
          return later.at(text_columns[0]) == row.at(text_columns[0]) && later.numbers() > 0;
        });
    if ((has_numbers || has_known_class) && !counts && !names_label) return i;
    after_header = row.filled() + 1 >= sample.filled;
  }
  fail("it has no rows of numbers");
}

bool is_index(const TableLayout& layout, std::span<const SampleRow> data) {
  if (!layout.names.empty()) {
    constexpr std::string_view kIndexNames[] = {"", "unnamed: 0", "index", "id", "imageid"};
    return std::ranges::count(kIndexNames, lower_case(layout.names[0])) > 0;
  }
  const double first = parse_number(data[0].at(0)).value_or(-1);
  for (size_t i = 0; i < data.size(); ++i) {
    if (parse_number(data[i].at(0)) != first + static_cast<double>(i)) return false;
  }
  return data.size() > 10 && (first == 0 || first == 1);
}

std::vector<size_t> find_labels(const TableLayout& layout, const std::vector<size_t>& text_columns,
                                const std::string& label) {
  const auto named = [&](std::string_view name) {
    std::vector<size_t> found;
    for (size_t i = layout.begin; i < layout.names.size(); ++i) {
      if (lower_case(layout.names[i]) == lower_case(name)) found.push_back(i);
    }
    require(found.size() <= 1, "two columns are named \"{}\"", name);
    return found;
  };
  if (!label.empty()) {
    if (!named(label).empty()) return named(label);
    if (lower_case(label) == "none") return {};
    require(lower_case(label) == "first" || lower_case(label) == "last", "it has no column named \"{}\"", label);
    return {lower_case(label) == "first" ? layout.begin : layout.end - 1};
  }
  for (const std::string_view name : kLabelNames) {
    if (!named(name).empty() && (name != "y" || named("x").empty())) return named(name);
  }
  if (text_columns.size() == 1) return text_columns;
  if (is_picture_width(layout.width())) return {};
  return {layout.begin, layout.end - 1};
}

}  // namespace

bool is_picture_width(size_t columns) {
  const auto side = static_cast<size_t>(std::llround(std::sqrt(columns)));
  return side >= 8 && side * side == columns;
}

std::string TableLayout::describe(size_t column) const {
  return fmt::format("column {}", column + 1) + (column < names.size() ? fmt::format(" (\"{}\")", names[column]) : "");
}

TableLayout find_layout(std::string_view text, bool is_whole, const std::string& label) {
  require(text.find('\0') == std::string_view::npos, "it is not a text table");
  // A comma comes last, as it also splits numbers that have a decimal comma.
  Sample sample(text, is_whole, ';');
  for (const char separator : {'\t', '|', ' ', ','}) {
    Sample other(text, is_whole, separator);
    const bool splits_decimals = separator == ',' && sample.separator != ' ' && sample.numbers > 0 &&
                                 sample.fault.empty() && 2 * sample.numbers >= static_cast<int64_t>(sample.rows.size());
    if ((other.numbers > sample.numbers && !splits_decimals) || (separator == ',' && sample.numbers == 0))
      sample = std::move(other);
  }
  require(sample.numbers > 0, "{}",
          sample.fault.empty() ? "it has no rows of two or more cells with numbers in them" : sample.fault);

  std::vector<size_t> text_columns;
  std::vector<size_t> blanks;
  for (size_t column = 0; column < sample.width; ++column) {
    const bool is_blank = std::ranges::all_of(
        sample.rows, [&](const SampleRow& row) { return row.at(column).empty() || row.filled() == 1; });
    if (is_blank || !sample.is_numeric(column)) (is_blank ? blanks : text_columns).push_back(column);
  }
  sample.filled = sample.width - blanks.size();
  const size_t first = find_first_data_row(sample, text_columns);
  TableLayout layout{.separator = sample.separator,
                     .first_line = sample.rows[first].line,
                     .end = sample.width,
                     .names = {},
                     .labels = {},
                     .blanks = blanks,
                     .notes = {}};
  size_t titles = first;
  if (first > 0 && sample.rows[first - 1].filled() + 1 >= sample.filled && sample.rows[first - 1].cells.size() > 1) {
    layout.names = sample.rows[--titles].cells;
    if (layout.names.size() < sample.width)
      layout.names.insert(layout.names.begin(), "");  // R leaves its row names unnamed
    layout.end = layout.names.size();
    layout.notes.push_back(fmt::format("line {} is the header", sample.rows[titles].line));
  }
  if (titles > 0)
    layout.notes.push_back(fmt::format("the text up to line {} is taken for a title", sample.rows[titles - 1].line));
  for (; !layout.blanks.empty() && layout.blanks[0] == layout.begin; ++layout.begin)
    layout.blanks.erase(layout.blanks.begin());
  if (layout.begin == 0 && layout.width() > 2 && is_index(layout, std::span(sample.rows).subspan(first))) {
    layout.notes.push_back(layout.describe(layout.begin++) + " is taken for an index, and left out");
    std::erase(text_columns, 0);
  }
  layout.labels = find_labels(layout, text_columns, label);
  return layout;
}

}  // namespace backtape::data
