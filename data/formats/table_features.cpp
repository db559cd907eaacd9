#include <backtape/autograd/ops.h>
#include <backtape/data/formats/table_features.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace backtape::data {
namespace {

constexpr size_t kMostCategories = 100;
constexpr size_t kMostNotes = 40;

void add_note(std::vector<std::string>& notes, std::string note) {
  if (notes.size() <= kMostNotes) notes.push_back(notes.size() < kMostNotes ? std::move(note) : "and so on");
}

std::string cell_on_line(const Table& table, const Table::Column& column, size_t category) {
  const auto row = std::ranges::find(column.codes, static_cast<std::int32_t>(category)) - column.codes.begin();
  return fmt::format("\"{}\" on line {}", column.categories[category].substr(0, 40), table.line(row));
}

/// A column that was read as text, counted by its cells.
struct Mixture {
  explicit Mixture(const Table::Column& column) {
    std::vector<int64_t> counts(column.categories.size());
    for (const std::int32_t code : column.codes) {
      if (code >= 0) ++counts[code];
    }
    for (size_t i = 0; i < counts.size(); ++i) {
      const bool is_number = parse_number(column.categories[i]).has_value();
      if (!is_number && is_missing(column.categories[i], true)) continue;
      (is_number ? numbers : texts) += counts[i];
      if (!is_number && different_texts++ == 0) first_text = i;
    }
  }

  int64_t numbers = 0;
  int64_t texts = 0;
  int64_t different_texts = 0;
  size_t first_text = 0;
};

[[noreturn]] void refuse_text(const TableFeatures& features, size_t column) {
  const Table::Column& cells = features.table.columns()[column];
  fail("{}, {}, is not a number; write NA for a missing one, or leave the column out with --ignore",
       cell_on_line(features.table, cells, Mixture(cells).first_text), features.layout.describe(column));
}

/// Each different text once, or nothing if the column should be left out.
std::vector<std::string> categories_of(const TableFeatures& features, size_t column) {
  const Table::Column& cells = features.table.columns()[column];
  const Mixture mixture(cells);
  const bool has_few =
      cells.categories.size() <= std::clamp<size_t>((mixture.numbers + mixture.texts) / 2, 2, kMostCategories);
  // Some text among measurements is a slip or a mark of its own. Much of it makes codes, such as tickets have.
  const bool is_rare = 20 * mixture.texts <= mixture.numbers + 20;
  const bool has_many_numbers = !has_few || cells.categories.size() > 20 + static_cast<size_t>(mixture.different_texts);
  if (mixture.numbers > mixture.texts && (is_rare || (mixture.different_texts <= 3 && has_many_numbers)))
    refuse_text(features, column);
  if (!has_few) return {};
  std::vector<std::string> categories;
  for (std::set<std::string> keys; const std::string& category : cells.categories) {
    if (!normalized(category))
      fail("the text in {} is not UTF-8; save the table as \"CSV UTF-8\"", features.layout.describe(column));
    if (keys.insert(spelling_key(category)).second) categories.push_back(category);
  }
  return categories;
}

/// Sets the ones in a [rows, categories] block of zeros.
void encode_categories(const TableFeatures& features, size_t column, const std::vector<std::string>& categories,
                       const Tensor& block) {
  const Table::Column& cells = features.table.columns()[column];
  std::map<std::string, int64_t> known;
  for (const std::string& category : categories) known.emplace(spelling_key(category), known.size());
  std::vector<int64_t> places;
  for (const std::string& category : cells.categories) {
    const auto found = known.find(spelling_key(category));
    places.push_back(found == known.end() ? -1 : found->second);
  }
  if (const auto unseen = std::ranges::count(places, -1); unseen > 0) {
    add_note(
        features.notes,
        fmt::format("{} has {} that training never saw, such as {}; it counts as none of the known ones",
                    features.layout.describe(column), unseen == 1 ? "a category" : fmt::format("{} categories", unseen),
                    cell_on_line(features.table, cells, std::ranges::find(places, -1) - places.begin())));
  }
  std::vector<int64_t> hot(cells.codes.size());
  std::ranges::transform(cells.codes, hot.begin(), [&](std::int32_t code) { return code < 0 ? -1 : places[code]; });
  block.copy_(tensor(hot).unsqueeze(1) == arange(std::ssize(categories)));
}

void check_numbers(const TableFeatures& features, const std::vector<size_t>& columns, const Tensor& numbers,
                   bool keeps_missing) {
  if (numbers.dtype() == kUInt8) return;
  const auto values = numbers.span<double>();
  const auto huge = std::ranges::find_if(values, [](double value) { return std::abs(value) > FLT_MAX; });
  if (huge != values.end()) {
    const int64_t at = huge - values.begin();
    fail("{} on line {}, {}, is not a finite number", *huge, features.table.line(at / numbers.size(1)),
         features.layout.describe(columns[at % numbers.size(1)]));
  }
  for (int64_t i = 0; const size_t column : columns) {
    const std::string& gap = features.table.columns()[column].first_gap;
    const int64_t slot = i++;
    if (gap.empty()) continue;
    require(keeps_missing, "{}, {}, is missing or not a finite number", gap, features.layout.describe(column));
    if (features.notes.size() > kMostNotes) break;
    add_note(features.notes, fmt::format("{} has {} missing, from {}", features.layout.describe(column),
                                         sum(isnan(select(numbers, 1, slot))).item<int64_t>(), gap));
  }
}

/// As id, user_id and PassengerId are.
bool is_id_name(std::string_view name) {
  const std::string lower = lower_case(name);
  if (!lower.ends_with("id")) return false;
  const auto before = static_cast<unsigned char>(name.size() > 2 ? name[name.size() - 3] : ' ');
  return std::isalpha(before) == 0 || (std::islower(before) != 0 && name[name.size() - 2] == 'I') || lower == "rowid";
}

}  // namespace

std::vector<std::string> texts_of(const Table::Column& column) {
  std::vector<std::string> texts;
  for (const std::int32_t code : column.codes) texts.push_back(code < 0 ? "" : column.categories[code]);
  return texts;
}

bool is_all_missing(const Table& table, size_t column) {
  const Table::Column& cells = table.columns()[column];
  if (cells.first_gap.empty()) return false;
  return cells.is_text ? cells.categories.empty() : all(isnan(table.gather({column}))).item<bool>();
}

std::vector<std::string> TableFeatures::ids(size_t column) const {
  const Table::Column& cells = table.columns()[column];
  std::vector<std::string> ids = texts_of(cells);
  if (cells.is_text) return std::ssize(cells.categories) == table.size() ? ids : std::vector<std::string>();
  for (std::set<double> seen; const double number : table.gather({column}).to_vector<double>()) {
    if (!std::isnan(number) && (number != std::floor(number) || !seen.insert(number).second)) return {};
    ids.push_back(std::isnan(number) ? "" : fmt::format("{:.0f}", number));
  }
  return ids;
}

void TableFeatures::decide(Schema& schema) const {
  for (int64_t i = 0; i < schema.width; ++i) {
    const size_t column = columns[i];
    const Table::Column& cells = table.columns()[column];
    const auto leave_out = [&](std::string_view reason) {
      schema.left_out.insert(i);
      add_note(notes, fmt::format("{} is left out, {}", layout.describe(column), reason));
    };
    if (schema.left_out.contains(i)) {
      leave_out("as asked");
    } else if ((is_id_name(cells.name) || (column == 0 && layout.counts_rows)) && !ids(column).empty()) {
      leave_out("as it holds ids");
    } else if (!cells.is_text) {
      if (is_all_missing(table, column)) leave_out("as it is empty");
    } else if (std::vector<std::string> categories = categories_of(*this, column); categories.empty()) {
      leave_out(fmt::format("as it holds {} different texts, like names or ids", cells.categories.size()));
    } else {
      add_note(notes, fmt::format("{} is one-hot encoded: {}{}", layout.describe(column),
                                  fmt::join(std::span(categories).first(std::min<size_t>(categories.size(), 5)), ", "),
                                  categories.size() > 5 ? fmt::format(" and {} more", categories.size() - 5) : ""));
      schema.categories[i] = std::move(categories);
    }
  }
}

Tensor TableFeatures::encode(const Schema& schema, bool keeps_missing) const {
  std::vector<size_t> numeric;
  for (int64_t i = 0; i < schema.width; ++i) {
    if (schema.left_out.contains(i) || schema.categories.contains(i)) continue;
    if (table.columns()[columns[i]].is_text) refuse_text(*this, columns[i]);
    numeric.push_back(columns[i]);
  }
  require(!numeric.empty() || !schema.categories.empty(), "it has no column to learn from besides the label");
  std::vector<Tensor> blocks = {table.gather(numeric)};
  check_numbers(*this, numeric, blocks[0], keeps_missing);
  for (const auto& [i, categories] : schema.categories)
    encode_categories(*this, columns[i], categories,
                      blocks.emplace_back(zeros({table.size(), categories.size()}, kUInt8)));
  return blocks.size() == 1 ? blocks[0] : cat(blocks, 1);
}

std::vector<std::string> feature_names(const Schema& schema) {
  std::vector<std::string> names;
  if (schema.columns.empty()) return names;
  for (int64_t i = 0; i < schema.width; ++i) {
    if (!schema.left_out.contains(i) && !schema.categories.contains(i)) names.push_back(schema.columns[i]);
  }
  for (const auto& [i, categories] : schema.categories) {
    for (const std::string& category : categories) names.push_back(schema.columns[i] + "=" + category);
  }
  return names;
}

}  // namespace backtape::data
