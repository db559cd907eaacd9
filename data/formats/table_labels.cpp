#include <backtape/autograd/ops.h>
#include <backtape/data/formats/table_labels.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace backtape::data {
namespace {

constexpr const char* kAdvice = "name the label's column (--label NAME, first or last)";

std::vector<size_t> columns_where(const TableLayout& layout, size_t first, const auto& holds) {
  std::vector<size_t> found;
  for (size_t i = first; i < layout.columns.size(); ++i) {
    if (holds(layout.columns[i])) found.push_back(i);
  }
  return found;
}

std::vector<size_t> named_by_user(const TableLayout& layout, size_t first, const std::string& label) {
  const std::string word = folded(label);
  const bool is_name =
      !columns_where(layout, 0, [&](const auto& column) { return folded(column.name) == word; }).empty();
  if (!is_name && word == "none") return {};
  if (!is_name && (word == "first" || word == "last")) return {word == "first" ? first : layout.columns.size() - 1};
  require(layout.has_header, "it has no header, and so no column named \"{}\"; write first or last", label);
  return {layout.find(label)};
}

/// How many classes it would give; none if it is unfit, or if its values hardly repeat, as a measurement's do.
size_t count_classes(const Table& table, size_t column, int64_t fewest_repeats = 2) {
  try {
    const size_t classes = labels_in(table, column).classes.size();
    return std::cmp_less_equal(classes, std::max<int64_t>(2, table.size() / fewest_repeats)) ? classes : 0;
  } catch (const Error&) {
    return 0;
  }
}

void require_class(double number, int64_t line) {
  require(number == std::floor(number) && std::abs(number) <= 0x1p53,
          "the label {} on line {} is not a class; this is for a classifier, not for regression", number, line);
}

}  // namespace

std::vector<size_t> label_candidates(const TableLayout& layout, size_t first, const ReadOptions& options) {
  if (!options.label.empty()) return named_by_user(layout, first, options.label);
  const size_t count = layout.columns.size() - first;
  const auto named = [&](const std::string& name) {
    return columns_where(layout, first, [&](const auto& column) { return lower_case(column.name) == name; });
  };
  std::set<std::string_view> features;
  if (options.schema && layout.has_header && !options.schema->columns.empty()) {
    if (auto same = named(lower_case(options.schema->label)); same.size() == 1) return same;
    features.insert(options.schema->columns.begin(), options.schema->columns.end());
  }
  std::vector<size_t> known = columns_where(
      layout, first, [&](const auto& column) { return is_label_name(column.name) && !features.contains(column.name); });
  const int64_t width = options.schema ? options.schema->width : options.features;
  if (known.empty() && std::cmp_equal(count, width)) return {};
  if (known.empty() && named("x").empty() && !features.contains("y")) known = named("y");
  if (known.size() > 1)
    fail("both {} and {} could hold the classes; {}", layout.describe(known[0]), layout.describe(known[1]), kAdvice);
  if (!known.empty()) return known;
  const auto others = columns_where(layout, first, [&](const auto& column) { return !features.contains(column.name); });
  if (options.schema && others.size() < count)
    return others.size() == 1 && options.schema->label.empty() ? others : known;
  if (options.schema && std::cmp_equal(count, width + 1) && options.schema->label_place >= 0)
    return {first + std::min<size_t>(options.schema->label_place, width)};

  std::vector<size_t> texts = columns_where(layout, first, [](const auto& column) { return column.is_text; });
  if (texts.empty() && is_picture_width(count)) return {};
  const size_t last = layout.columns.size() - 1;
  if (texts.size() == 1 && (texts[0] == last || is_picture_width(count - 1))) return texts;
  return {texts.size() == 1 ? texts[0] : first, last};
}

size_t choose_label(const Table& table, const TableLayout& layout, const std::vector<size_t>& candidates) {
  if (candidates.size() == 1) return candidates[0];
  const size_t left = candidates[0];
  const size_t right = candidates[1];
  const Table::Column& column = table.columns()[left];
  // Text that repeats is likelier to be the label than numbers are, unless those repeat a lot.
  const bool is_only_text = column.is_text && !table.columns()[right].is_text &&
                            std::cmp_less_equal(column.categories.size(), std::max<int64_t>(2, table.size() / 2));
  if (is_only_text && (table.size() < 20 || count_classes(table, right, 10) < 2)) return left;
  const size_t first = count_classes(table, left);
  const size_t last = count_classes(table, right);
  if ((first > 1) != (last > 1)) return first > 1 ? left : right;
  // Beside pixels, the label is the column with far fewer values.
  if (first > 1 && is_picture_width(right - left) && std::max(first, last) > 2 * std::min(first, last))
    return first < last ? left : right;
  if (first > 1 && column.is_text)
    fail("both {} and {} could hold the classes; {}", layout.describe(left), layout.describe(right), kAdvice);
  fail("{} the first {} the last column could hold the classes; {}", first > 1 ? "both" : "neither",
       first > 1 ? "and" : "nor", kAdvice);
}

Labels labels_in(const Table& table, size_t column) {
  const Table::Column& labels = table.columns()[column];
  if (!labels.first_gap.empty()) {
    const size_t line = labels.first_gap.rfind("line ");
    fail("{} has no label: {} marks a missing one", labels.first_gap.substr(line),
         labels.first_gap.substr(0, line - std::strlen(" on ")));
  }
  if (!labels.is_text) {
    const Tensor numbers = table.gather({column}).to(kFloat64);
    for (int64_t row = 0; const double number : numbers.span<double>()) require_class(number, table.line(row++));
    return as_labels(numbers);
  }
  require(labels.categories.size() <= kMaxClasses, "there are more than {} classes", kMaxClasses);
  std::vector<std::string> names = labels.categories;
  std::map<std::string, std::string> spellings;
  for (std::int32_t code = 0; std::string & name : names) {
    const auto line = [&, code] { return table.line(std::ranges::find(labels.codes, code) - labels.codes.begin()); };
    if (!normalized(name)) fail("the label on line {} is not UTF-8; save the table as \"CSV UTF-8\"", line());
    const auto number = parse_number(name);
    if (number && std::isalpha(static_cast<unsigned char>(name.back())) == 0) {
      if (*number != std::floor(*number)) require_class(*number, line());
      name = spelling_key(name);
    }
    const std::string& first = spellings.try_emplace(spelling_key(name), name).first->second;
    if (first != name)
      fail(R"(the label "{}" on line {} differs from "{}" only in letter case or form)", name, line(), first);
    ++code;
  }
  return renumbered({tensor(labels.codes), names}, sorted_classes(names));
}

}  // namespace backtape::data
