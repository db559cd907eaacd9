#include <backtape/data/formats/table_layout.h>

#include <algorithm>

namespace backtape::data {
namespace {

constexpr size_t kSampleRows = 100;
constexpr size_t kSampleCells = size_t{1} << 18;
constexpr size_t kFewestSampleRows = 4;

enum class Kind : std::uint8_t { Missing, Number, Text };

struct SampleRow {
  SampleRow(Cells row, int64_t number) : line(number), length(row.size()) {
    while (row.back().empty()) row = row.first(row.size() - 1);
    for (const std::string_view cell : row) {
      const std::string& text = cells.emplace_back(tidied(cell));
      kinds.push_back(parse_number(text) ? Kind::Number : is_missing(text, true) ? Kind::Missing : Kind::Text);
    }
    numbers = std::ranges::count(kinds, Kind::Number);
    filled = cells.size() - std::ranges::count(cells, "");
  }
  std::string_view at(size_t column) const { return column < cells.size() ? cells[column] : std::string_view(); }
  Kind kind(size_t column) const { return column < kinds.size() ? kinds[column] : Kind::Missing; }

  int64_t line;
  size_t length;
  std::vector<std::string> cells;  // without empty ones at the end
  std::vector<Kind> kinds;
  size_t numbers = 0;
  size_t filled = 0;
};

/// The first rows, as one separator splits them.
struct Sample {
  Sample(std::string_view text, bool is_whole, char cell_separator) : separator(cell_separator) {
    size_t cells = 0;
    const auto is_full = [&] {
      return rows.size() == kSampleRows || (cells > kSampleCells && rows.size() >= kFewestSampleRows);
    };
    CsvSplitter splitter(separator, [&](Cells row, int64_t line) {
      if (!is_full()) cells += rows.emplace_back(row, line).length;
    });
    try {
      for (size_t at = 0; at < text.size() && !is_full(); at += 16384) splitter.feed(text.substr(at, 16384));
      if (is_whole && !is_full()) splitter.finish();
    } catch (const Error& error) {
      fault = error.what();  // with a wrong separator, quotes seem stray
    }
    std::map<size_t, int64_t> lengths;
    for (const SampleRow& row : rows) ++lengths[row.length];
    for (const SampleRow& row : later_rows()) {
      if (std::pair(lengths[row.length], row.length) > std::pair(agreeing, width))
        std::tie(agreeing, width) = std::pair(lengths[row.length], row.length);
      number_share +=
          static_cast<double>(row.numbers) / static_cast<double>(std::max<size_t>(row.filled, 1) * later_rows().size());
    }
  }

  /// Those that are surely neither a title nor a header.
  std::span<const SampleRow> later_rows() const { return std::span(rows).subspan(rows.size() / 2); }

  char separator;
  std::vector<SampleRow> rows;
  size_t width = 0;
  int64_t agreeing = 0;  // rows of that width
  double number_share = 0;
  std::string fault;
};

/// Of the separators that give most rows one width, the one that leaves the most numbers.
Sample best_sample(std::string_view text, bool is_whole) {
  Sample best(text, is_whole, ',');
  for (const char separator : {';', '\t', '|', ' '}) {
    if (text.find(separator) == std::string_view::npos) continue;
    Sample other(text, is_whole, separator);
    // Spaces are also a part of text, and commas of numbers.
    const bool is_space = separator == ' ';
    if (other.width < 2 || (is_space && other.number_share == 0)) continue;
    const double gain = other.number_share - best.number_share;
    const bool is_better = is_space ? other.agreeing >= best.agreeing && gain > 1e-9
                                    : 3 * other.agreeing >= 2 * best.agreeing &&
                                          (gain > 1e-9 || (gain > -1e-9 && other.agreeing >= best.agreeing));
    if (best.width < 2 || 2 * other.agreeing > 3 * best.agreeing || is_better) best = std::move(other);
  }
  require(!best.rows.empty(), "{}", best.fault.empty() ? "it has no rows" : best.fault);
  return best;
}

/// pandas names the columns of a plain array 0, 1, 2 and so on.
bool counts_columns(const SampleRow& row, const SampleRow& last) {
  const size_t first = std::ranges::find(row.cells, "0") - row.cells.begin();
  size_t count = 0;
  while (row.at(first + count) == std::to_string(count)) ++count;
  const bool has_fractions =
      std::ranges::any_of(last.cells, [](const auto& cell) { return cell.find_first_of(".,") != std::string::npos; });
  return count >= 3 && count == row.numbers && count + 2 >= row.cells.size() &&
         (count > 8 || count < row.cells.size() || has_fractions);
}

class Rows {
 public:
  explicit Rows(const Sample& sample) : rows_(sample.rows), is_numeric_(sample.width) {
    for (size_t column = 0; column < sample.width; ++column) {
      const auto count = [&](Kind kind) {
        return std::ranges::count(sample.later_rows(), kind, [&](const SampleRow& row) { return row.kind(column); });
      };
      is_numeric_[column] = count(Kind::Number) >= std::max<int64_t>(1, count(Kind::Text));
    }
    for (const SampleRow& row : sample.later_rows()) filled_ = std::max(filled_, std::min(row.filled, sample.width));
  }

  /// Whether a row has too few cells to name the columns. It may leave an index unnamed.
  bool is_short(size_t i) const { return rows_[i].filled + 1 < filled_ || (rows_[i].filled == 1 && filled_ > 1); }

  /// The first row that is neither a title nor a header. A damaged row counts, so that it is reported.
  size_t first_data_row() const {
    for (size_t i = 0; i < rows_.size(); ++i) {
      const bool is_comment = rows_[i].at(0).starts_with("# ") || rows_[i].at(0) == "#";
      const bool names_label = std::ranges::any_of(rows_[i].cells, is_label_name) && !recurs(i);
      const bool after_header = i > 0 && !is_short(i - 1) && rows_[i - 1].length + 1 >= rows_[i].length;
      if (is_comment || names_label || (!after_header && counts_columns(rows_[i], rows_.back()))) continue;
      if (is_data(i) || (after_header && rows_[i - 1].filled >= rows_[i].filled)) return i;
    }
    return rows_.size();
  }

 private:
  /// Whether one of the row's texts comes again in its column, as a name would not.
  bool recurs(size_t i) const {
    for (size_t column = 0; column < is_numeric_.size(); ++column) {
      if (is_numeric_[column] || rows_[i].kind(column) != Kind::Text) continue;
      const auto later = std::span(rows_).subspan(i + 1);
      if (std::ranges::any_of(later, [&](const SampleRow& row) { return row.at(column) == rows_[i].at(column); }))
        return true;
    }
    return false;
  }

  bool is_data(size_t i) const {
    const SampleRow& row = rows_[i];
    if (recurs(i)) return true;
    if (row.filled <= 2 && row.filled < filled_ && row.kind(0) == Kind::Text && row.numbers < 2 &&
        (row.numbers == 0 || is_short(i) || is_numeric_[0]))
      return false;  // a title
    int64_t balance = 0;
    for (size_t column = 0; column < is_numeric_.size(); ++column) {
      if (is_numeric_[column] && !row.at(column).empty()) balance += row.kind(column) == Kind::Text ? -1 : 1;
    }
    return balance > 0 || (balance == 0 && row.numbers > 0);
  }

  const std::vector<SampleRow>& rows_;
  size_t filled_ = 0;  // cells in a full row
  std::vector<bool> is_numeric_;
};

std::vector<std::string> names_in(const SampleRow& header, std::span<const SampleRow> data, char separator) {
  std::vector<std::string> names = header.cells;
  // numpy.savetxt writes its header as a comment.
  if (names[0] == "#" && separator == ' ') names.erase(names.begin());
  if (!names.empty() && names[0].starts_with("# ")) names[0].erase(0, 2);
  // R leaves its row names unnamed.
  const auto is_longer = [&](const SampleRow& row) { return row.cells.size() == names.size() + 1; };
  const bool ends_unnamed = header.length > header.cells.size();
  if (!ends_unnamed && 2 * std::ranges::count_if(data, is_longer) > std::ssize(data)) names.insert(names.begin(), "");
  return names;
}

bool counts_rows(std::span<const SampleRow> data, size_t place) {
  const int64_t first = !data.empty() && data[0].at(place) == "1" ? 1 : 0;
  for (int64_t i = 0; i < std::ssize(data); ++i) {
    if (parse_number(data[i].at(place)) != static_cast<double>(first + i)) return false;
  }
  return data.size() > 10;
}

}  // namespace

bool is_label_name(std::string_view name) {
  static constexpr std::string_view kNames[] = {"label",   "labels",  "class",    "target", "digit",
                                                "species", "variety", "category", "outcome"};
  return name.size() <= 8 && std::ranges::count(kNames, lower_case(name)) > 0;
}

size_t TableLayout::find(std::string_view name) const {
  std::vector<size_t> found;
  for (const bool is_exact : {true, false}) {
    const std::string wanted = is_exact ? tidied(name) : folded(name);
    for (size_t i = 0; i < columns.size(); ++i) {
      if ((is_exact ? columns[i].name : folded(columns[i].name)) == wanted) found.push_back(i);
    }
    if (!found.empty()) break;
  }
  require(found.size() == 1, "it has {} named \"{}\"", found.empty() ? "no column" : "several columns", name);
  return found[0];
}

std::string TableLayout::describe(size_t column) const {
  return fmt::format("column {}", columns[column].place + 1) +
         (has_header ? fmt::format(" (\"{}\")", columns[column].name) : "");
}

TableLayout find_layout(TextFile& file, std::optional<bool> header) {
  const auto [text, is_whole] = file.start();
  require(text.find('\0') == std::string_view::npos, "it is not a text table");
  const Sample sample = best_sample(text, is_whole);
  const Rows rows(sample);
  size_t first = rows.first_data_row();
  bool has_header = first > 0 && !rows.is_short(first - 1);
  if (header && *header != has_header) first = (has_header = *header) ? first + 1 : first - 1;
  require(first < sample.rows.size(), "{}", sample.fault.empty() ? "it has no rows of data" : sample.fault);
  const auto data = std::span(sample.rows).subspan(first);

  TableLayout layout;
  layout.separator = sample.separator;
  layout.first_line = data[0].line;
  layout.has_header = has_header;
  std::vector<std::string> names;
  if (has_header) {
    names = names_in(sample.rows[--first], data, sample.separator);
    layout.notes.push_back(fmt::format("line {} is the header", sample.rows[first].line));
  }
  if (first > 0)
    layout.notes.push_back(fmt::format("the text up to line {} is taken for a title", sample.rows[first - 1].line));
  for (size_t place = 0; place < std::max(sample.width, names.size()); ++place) {
    const std::string name = !has_header ? std::to_string(place) : place < names.size() ? names[place] : "";
    const bool is_empty = std::ranges::all_of(data, [&](const SampleRow& row) { return row.at(place).empty(); });
    if (is_empty && (!has_header || name.empty())) {
      layout.blanks.push_back(place);
      continue;
    }
    const bool is_text = std::ranges::any_of(data, [&](const SampleRow& row) { return row.kind(place) == Kind::Text; });
    layout.columns.push_back({.name = name, .is_text = is_text, .place = static_cast<int64_t>(place)});
    layout.first_row.emplace_back(data[0].at(place));
  }
  require(!layout.columns.empty(), "it has no rows of data");
  std::erase_if(layout.blanks, [&](size_t place) { return std::cmp_greater(place, layout.columns.back().place); });
  layout.counts_rows = counts_rows(data, layout.columns[0].place);
  return layout;
}

}  // namespace backtape::data
