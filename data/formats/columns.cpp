#include <backtape/autograd/ops.h>
#include <backtape/data/files.h>
#include <backtape/data/formats/columns.h>
#include <backtape/data/formats/table_layout.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

namespace backtape::data {
namespace {

/// Up to three digits, as nearly every cell of a table of pixels is; or else 256.
unsigned small_whole_number(std::string_view cell) {
  if (cell.empty() || cell.size() > 3) return 256;
  unsigned number = 0;
  for (const char letter : cell) {
    if (letter < '0' || letter > '9') return 256;
    number = 10 * number + letter - '0';
  }
  return number;
}

}  // namespace

/// One pass over the rows.
class TableParser {
  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
  };
  using Spellings = std::unordered_map<std::string, std::int32_t, TextHash, std::equal_to<>>;

 public:
  TableParser(TableLayout& layout, DecimalMark& mark, const TextFile::Extent& extent) : layout_(layout), mark_(mark) {
    for (size_t i = 0; i < layout.columns.size(); ++i) {
      const Table::Column& column = table_.columns_.emplace_back(layout.columns[i]);
      table_.slots_.push_back(std::ssize(numeric_));
      (column.is_text ? textual_ : numeric_).emplace_back(i, column.place);
    }
    spellings_.resize(textual_.size());
    has_words_.resize(numeric_.size());
    // Growing would touch twice the memory, which costs a third of the time.
    expected_cells_ = std::min(extent.lines * numeric_.size(), extent.bytes);
    table_.bytes_.reserve(expected_cells_);
  }

  void add_row(Cells cells, int64_t line) {
    if (line < layout_.first_line) return;
    const auto end = static_cast<size_t>(layout_.columns.back().place + 1);
    require(cells.size() >= end && std::ranges::all_of(cells.subspan(end), &std::string_view::empty),
            "line {} has {} cells, and the table has {} columns", line, cells.size(), end);
    for (const size_t place : layout_.blanks)
      require(cells[place].empty(), "line {} has a value in column {}, which was empty", line, place + 1);
    if (std::exchange(last_line_, line) != line - 1) table_.lines_.emplace_back(table_.size_, line);
    ++table_.size_;
    for (size_t i = is_narrow_ ? add_bytes(cells, line) : 0; i < numeric_.size(); ++i)
      table_.reals_.push_back(number_in(cells, i, line));
    for (size_t i = 0; i < textual_.size(); ++i) {
      const std::string_view cell = cells[textual_[i].second];
      auto known = spellings_[i].find(cell);
      if (known == spellings_[i].end()) known = spellings_[i].emplace(cell, spellings_[i].size()).first;
      table_.columns_[textual_[i].first].codes.push_back(known->second);
    }
  }

  /// Nothing, if the pass showed that another is needed.
  std::optional<Table> finish() {
    for (size_t slot = 0; slot < numeric_.size(); ++slot) {
      if (has_words_[slot] && !has_numbers(slot)) found_text_ = layout_.columns[numeric_[slot].first].is_text = true;
    }
    if (found_text_) mark_ = {};
    if (found_text_ || !mark_.settle()) return std::nullopt;
    for (size_t i = 0; i < textual_.size(); ++i) number_categories(table_.columns_[textual_[i].first], spellings_[i]);
    table_.by_name_.resize(table_.columns_.size());
    std::iota(table_.by_name_.begin(), table_.by_name_.end(), 0);
    std::ranges::sort(table_.by_name_, {}, [&](size_t i) -> std::string_view { return table_.columns_[i].name; });
    return std::move(table_);
  }

 private:
  /// Returns how many of the row's numbers it took before one that is no byte.
  size_t add_bytes(Cells cells, int64_t line) {
    std::vector<std::uint8_t>& bytes = table_.bytes_;
    const size_t width = numeric_.size();
    bytes.resize(bytes.size() + width);
    std::uint8_t* const row = bytes.data() + bytes.size() - width;
    const auto* const places = numeric_.data();
    for (size_t i = 0; i < width; ++i) {
      unsigned whole = small_whole_number(cells[places[i].second]);
      if (whole > 255) [[unlikely]] {
        const double number = number_in(cells, i, line);
        if (std::signbit(number) || number > 255 || number != std::floor(number)) {
          table_.reals_.reserve(expected_cells_);
          table_.reals_.assign(bytes.data(), row + i);
          bytes = std::vector<std::uint8_t>();
          is_narrow_ = false;
          return i;
        }
        whole = static_cast<unsigned>(number);
      }
      row[i] = static_cast<std::uint8_t>(whole);
    }
    return width;
  }

  double number_in(Cells cells, size_t slot, int64_t line) {
    const auto [column, place] = numeric_[slot];
    if (const double number = mark_.parse(cells[place], line); !std::isnan(number)) return number;
    const std::string cell = tidied(cells[place]);
    if (const double number = mark_.parse(cell, line); !std::isnan(number)) return number;
    if (!is_missing(cell, true)) found_text_ = layout_.columns[column].is_text = true;
    if (!is_missing(cell, false)) has_words_[slot] = true;
    note_gap(table_.columns_[column], cell, line);
    return NAN;
  }

  bool has_numbers(size_t slot) const {
    for (size_t at = slot; at < table_.reals_.size(); at += numeric_.size()) {
      if (!std::isnan(table_.reals_[at])) return true;
    }
    return false;
  }

  static void note_gap(Table::Column& column, std::string_view cell, int64_t line) {
    if (column.first_gap.empty()) column.first_gap = fmt::format("\"{}\" on line {}", cell, line);
  }

  /// Spellings that look the same become one category, and marks of missing cells none.
  void number_categories(Table::Column& column, const Spellings& spellings) const {
    std::vector<std::string> texts(spellings.size());
    for (const auto& [spelling, code] : spellings) texts[code] = tidied(spelling);
    // Among EU, AS and SA, NA is a place.
    const bool are_codes = texts.size() > 2 && std::ranges::all_of(texts, [](const std::string& text) {
                             return text.empty() || (text.size() == 2 && std::ranges::all_of(text, [](char letter) {
                                                       return letter >= 'A' && letter <= 'Z';
                                                     }));
                           });
    std::vector<std::int32_t> order(texts.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::int32_t code) -> std::string_view { return texts[code]; });
    std::vector<std::int32_t> numbers(texts.size(), -1);
    for (const std::int32_t code : order) {
      if (are_codes ? texts[code].empty() : is_missing(texts[code], false)) continue;
      if (column.categories.empty() || column.categories.back() != texts[code])
        column.categories.push_back(texts[code]);
      numbers[code] = static_cast<std::int32_t>(column.categories.size() - 1);
    }
    for (int64_t row = 0; row < table_.size_; ++row) {
      const std::int32_t code = std::exchange(column.codes[row], numbers[column.codes[row]]);
      if (numbers[code] < 0) note_gap(column, texts[code], table_.line(row));
    }
  }

  TableLayout& layout_;
  DecimalMark& mark_;
  Table table_;
  std::vector<std::pair<size_t, size_t>> numeric_;  // places in the table, and in the file
  std::vector<std::pair<size_t, size_t>> textual_;
  std::vector<Spellings> spellings_;
  std::vector<bool> has_words_;  // such as None, which is a gap only among numbers
  size_t expected_cells_ = 0;
  int64_t last_line_ = -1;
  bool is_narrow_ = true;
  bool found_text_ = false;
};

Table read_columns(TextFile& file, TableLayout layout) {
  const TextFile::Extent extent = file.estimate();
  for (DecimalMark mark;;) {
    TableParser parser(layout, mark, extent);
    CsvSplitter splitter(layout.separator, [&](Cells cells, int64_t line) { parser.add_row(cells, line); });
    file.for_each_piece([&](std::string_view piece) { splitter.feed(piece); });
    splitter.finish();
    if (std::optional<Table> table = parser.finish()) return std::move(*table);
  }
}

Table read_csv(const Path& path, const CsvOptions& options) {
  return naming(path, [&] {
    TextFile file(path);
    TableLayout layout = find_layout(file, options.header);
    for (const std::string& name : options.text) layout.columns[layout.find(name)].is_text = true;
    return read_columns(file, std::move(layout));
  });
}

std::vector<std::string> Table::names() const {
  std::vector<std::string> names(columns_.size());
  std::ranges::transform(columns_, names.begin(), &Column::name);
  return names;
}

size_t Table::find(std::string_view name) const {
  const auto found =
      std::ranges::equal_range(by_name_, name, {}, [&](size_t i) -> std::string_view { return columns_[i].name; });
  require(found.size() == 1, "the table has {} named \"{}\"", found.empty() ? "no column" : "several columns", name);
  return found[0];
}

Tensor Table::operator[](std::string_view name) const { return gather({find(name)}).to(kFloat64).squeeze(1); }

Tensor Table::numbers(const std::vector<std::string>& names) const {
  std::vector<size_t> places(names.size());
  std::ranges::transform(names, places.begin(), [&](const std::string& name) { return find(name); });
  return gather(places).to(kFloat64);
}

Tensor Table::codes(std::string_view name) const {
  require(column(name).is_text, "the column \"{}\" holds numbers; name it in CsvOptions::text", name);
  return tensor(column(name).codes);
}

Tensor Table::gather(const std::vector<size_t>& columns) const {
  std::vector<int64_t> slots;
  for (const size_t i : columns) {
    const Column& column = columns_.at(i);
    if (column.is_text) {
      const auto text = std::ranges::find_if(column.categories, [](const auto& cell) { return !parse_number(cell); });
      fail("the column \"{}\" holds text{}", column.name,
           text == column.categories.end() ? "" : fmt::format(", such as \"{}\"", *text));
    }
    slots.push_back(slots_[i]);
  }
  const auto copy = [&]<class T>(const std::vector<T>& cells, DType type) {
    Tensor result = empty({size_, slots.size()}, type);
    T* to = result.template mutable_data_ptr<T>();
    for (int64_t row = 0; row < size_; ++row) {
      const T* const from = cells.data() + row * (std::ssize(cells) / size_);
      to = std::ranges::transform(slots, to, [from](int64_t slot) { return from[slot]; }).out;
    }
    return result;
  };
  return reals_.empty() ? copy(bytes_, kUInt8) : copy(reals_, kFloat64);
}

int64_t Table::line(int64_t row) const {
  require(row >= 0 && row < size_, "the table has no row {}", row);
  const auto [first_row, first_line] =
      *--std::ranges::upper_bound(lines_, row, {}, &std::pair<int64_t, int64_t>::first);
  return first_line + row - first_row;
}

}  // namespace backtape::data
