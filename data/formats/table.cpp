#include <backtape/autograd/ops.h>
#include <backtape/data/files.h>
#include <backtape/data/formats/table.h>
#include <backtape/data/formats/table_features.h>
#include <backtape/data/formats/table_labels.h>

#include <algorithm>
#include <numeric>

namespace backtape::data {
namespace {

bool starts_with_index(const TableLayout& layout, size_t fewest_others) {
  constexpr std::string_view kIndexNames[] = {"", "unnamed: 0", "index", "id", "imageid"};
  return layout.columns.size() > fewest_others &&
         (layout.has_header ? std::ranges::count(kIndexNames, lower_case(layout.columns[0].name)) > 0
                            : layout.counts_rows);
}

/// As pixel0, px_3_4, 1x1 and 0 are.
bool is_pixel_name(const std::string& name) {
  std::string letters = lower_case(name);
  std::erase_if(letters, [](unsigned char letter) { return std::isalpha(letter) == 0 && letter < 128; });
  return letters.empty() || letters == "x" || letters == "p" || letters == "px" ||
         letters.find("pix") != std::string::npos;
}

/// A spreadsheet's last row may add up the others. A few columns show it.
void refuse_totals(const Table& table) {
  std::vector<size_t> columns;
  for (size_t i = 0; i < table.columns().size() && columns.size() < 8; ++i) {
    if (!table.columns()[i].is_text) columns.push_back(i);
  }
  if (table.size() < 10 || columns.empty()) return;
  const Tensor numbers = table.gather(columns).to(kFloat64);
  const Tensor above = where(isnan(numbers), 0, numbers)[Slice(0, -1)];
  const Tensor last = numbers[-1];
  const Tensor is_total = abs(sum(above, 0) - last) <= 1e-4 * abs(last) && abs(last) > 2 * amax(abs(above), 0);
  require(sum(is_total).item<size_t>() < std::min<size_t>(2, columns.size()),
          "line {} holds the totals of the rows above; delete it", table.line(table.size() - 1));
}

class ExampleReader {
 public:
  ExampleReader(TextFile& file, const ReadOptions& options)
      : options_(options), file_(file), layout_(find_layout(file)), notes_(layout_.notes) {}

  Examples read() {
    find_index();
    const std::vector<size_t> candidates = label_candidates(layout_, first_, options_);
    // True and false keep their spelling as classes.
    if (candidates.size() == 1 && std::isalpha(static_cast<unsigned char>(layout_.first_row[candidates[0]][0])) != 0)
      layout_.columns[candidates[0]].is_text = true;
    if (options_.schema && candidates.size() <= 1) keep_categories_as_text(*options_.schema, candidates);
    const Table table = read_columns(file_, layout_);
    refuse_totals(table);
    const size_t label = candidates.empty() ? kAbsent : choose_label(table, layout_, candidates);

    Schema schema = options_.schema ? *options_.schema : outline(label);
    const ColumnMap columns = match(schema, label);
    const TableFeatures features{table, layout_, columns, notes_};
    const Labels labels = has_labels(table, label) ? labels_in(table, label) : Labels();
    if (!options_.schema) features.decide(schema);
    Examples examples = shaped(features.encode(schema, options_.exact && schema.shape.size() <= 1), schema);
    examples.labels = labels;
    examples.columns = feature_names(schema);
    if (labels.indices.defined()) notes_.push_back("the label is " + layout_.describe(label));
    if (first_ == 1) examples.ids = texts_of(table.columns()[0]);
    for (const int64_t i : schema.left_out) {
      if (examples.ids.empty() && columns[i] != kAbsent) examples.ids = features.ids(columns[i]);
    }
    examples.notes.insert(examples.notes.begin(), notes_.begin(), notes_.end());
    return examples;
  }

 private:
  void find_index() {
    const std::optional<Schema>& schema = options_.schema;
    const bool is_feature =
        schema && (layout_.has_header ? std::ranges::count(schema->columns, layout_.columns[0].name) > 0
                                      : std::ssize(layout_.columns) <= schema->width);
    const bool is_label = !options_.label.empty() && folded(options_.label) == folded(layout_.columns[0].name);
    const bool keeps_its_index = schema && schema->has_index && !layout_.has_header && schema->columns.empty() &&
                                 std::ssize(layout_.columns) > schema->width;
    if (is_feature || is_label || !(keeps_its_index || starts_with_index(layout_, schema ? 1 : 2))) return;
    first_ = 1;
    layout_.columns[0].is_text = true;
    notes_.push_back(layout_.describe(0) + " is taken for an index, and left out");
  }

  /// A test set's label column may be there, but not filled in.
  bool has_labels(const Table& table, size_t label) const {
    return label != kAbsent && !options_.skip_labels && !(options_.schema && is_all_missing(table, label));
  }

  ColumnMap all_but(size_t label) const {
    ColumnMap columns(layout_.columns.size() - first_);
    std::iota(columns.begin(), columns.end(), first_);
    std::erase(columns, label);
    return columns;
  }

  /// What the header and the options settle.
  Schema outline(size_t label) const {
    const ColumnMap columns = all_but(label);
    require(!columns.empty(), "it has no column besides the label");
    Schema schema{.has_index = first_ == 1, .width = std::ssize(columns)};
    if (label != kAbsent) schema.label_place = static_cast<int64_t>(label - first_);
    if (layout_.has_header) {
      if (label != kAbsent) schema.label = layout_.columns[label].name;
      for (const size_t column : columns) {
        require(normalized(layout_.columns[column].name).has_value(),
                "the name of column {} is not UTF-8; save the table as \"CSV UTF-8\"", column + 1);
        schema.columns.push_back(layout_.columns[column].name);
      }
    }
    for (const std::string& name : options_.ignore) {
      const auto place =
          std::ranges::find(layout_.columns, parse_number(name).value_or(0) - 1,
                            [](const Table::Column& column) { return static_cast<double>(column.place); });
      require(layout_.has_header || place != layout_.columns.end(), "it has no header, and no column number {}", name);
      const size_t column = layout_.has_header ? layout_.find(name) : place - layout_.columns.begin();
      require(column != label, "{} holds the labels, so it cannot be left out", layout_.describe(column));
      if (column >= first_) schema.left_out.insert(std::ranges::find(columns, column) - columns.begin());
    }
    return schema;
  }

  /// By name if both have names, and otherwise by place.
  ColumnMap match(const Schema& schema, size_t label) const {
    ColumnMap own = all_but(label);
    const auto name_of = [&](size_t column) -> const std::string& { return layout_.columns[column].name; };
    if (std::ranges::equal(own, schema.columns, {}, name_of)) return own;
    const bool has_names = layout_.has_header && !schema.columns.empty();
    if (has_names) {
      std::map<std::string, size_t> exact;
      std::map<std::string, size_t> loose;
      const auto add = [](auto& places, const std::string& name, size_t column) {
        if (!places.emplace(name, column).second) places[name] = kAbsent;
      };
      for (const size_t column : own) add(exact, name_of(column), column), add(loose, folded(name_of(column)), column);
      ColumnMap columns;
      for (const std::string& name : schema.columns) {
        const size_t column =
            exact.contains(name) ? exact[name] : loose.try_emplace(folded(name), kAbsent).first->second;
        if (column == kAbsent && !schema.left_out.contains(std::ssize(columns))) break;
        columns.push_back(column);
      }
      if (std::ssize(columns) == schema.width) return columns;
      // Pixels go by many names.
      require(schema.shape.size() > 1, "it needs exactly one column named \"{}\", as the training set had",
              schema.columns[columns.size()]);
    }
    require(std::ssize(own) == schema.width, "it has {} columns besides any label, and the training set had {}",
            own.size(), schema.width);
    require(!schema.has_index || first_ == 1 || layout_.has_header || label == kAbsent,
            "it has no header, so its first column could be an index or not; add the training set's header");
    return own;
  }

  /// Text in the training set may happen to be all numbers here.
  void keep_categories_as_text(const Schema& schema, const std::vector<size_t>& label) {
    const ColumnMap columns = match(schema, label.empty() ? kAbsent : label[0]);
    for (const auto& [i, categories] : schema.categories) layout_.columns[columns[i]].is_text = true;
    for (const int64_t i : schema.left_out) {
      if (columns[i] != kAbsent) layout_.columns[columns[i]].is_text = true;
    }
  }

  Examples shaped(const Tensor& values, Schema schema) const {
    ReadOptions options = options_;
    const bool has_gaps = values.dtype() != kUInt8 && options.exact && !all_finite(values);
    const bool may_be_pixels =
        schema.categories.empty() && !has_gaps && std::ranges::all_of(feature_names(schema), is_pixel_name);
    if (options.form == Form::Detect && !may_be_pixels) options.form = Form::Features;
    Examples examples =
        has_gaps ? Examples{.inputs = values, .schema = {.shape = {values.size(1)}}} : as_examples(values, options);
    schema.shape = examples.schema.shape;
    schema.white = examples.schema.white;
    examples.schema = std::move(schema);
    return examples;
  }

  const ReadOptions& options_;
  TextFile& file_;
  TableLayout layout_;
  std::vector<std::string> notes_;
  size_t first_ = 0;  // the first column that is no index
};

}  // namespace

Examples parse_table(std::string_view text, const std::string& label) {
  TextFile file(text.data(), text.size());
  return ExampleReader(file, {.label = label}).read();
}

Examples read_table_as(const Path& path, const ReadOptions& options) {
  return naming(path, [&] {
    TextFile file(path);
    return ExampleReader(file, options).read();
  });
}

Examples read_table(const Path& path, const std::string& label) { return read_table_as(path, {.label = label}); }

Labels read_table_labels(const Path& path, const Examples& examples) {
  return naming(path, [&] {
    TextFile file(path);
    const auto read = [&](std::optional<bool> header) {
      TableLayout layout = find_layout(file, header);
      require(layout.columns.size() <= 2, "it has {} columns, not the labels alone or beside their ids",
              layout.columns.size());
      layout.columns[0].is_text |= layout.columns.size() == 2;
      return read_columns(file, layout);
    };
    // One column hardly shows whether it has a header, and pandas names it 0. The number of examples does.
    Table table = read({});
    const bool may_be_header = find_layout(file).first_row.back() == "0";
    const Table::Column& guess = table.columns().back();
    const bool may_be_label = guess.is_text && !is_label_name(guess.name);
    if ((table.size() == examples.size() - 1 && may_be_label) || (table.size() == examples.size() + 1 && may_be_header))
      table = read(table.size() > examples.size());
    require(table.size() == examples.size(), "it holds {} labels for {} examples", table.size(), examples.size());
    const std::string& name = table.columns().back().name;
    for (int64_t i = 0; const std::string& column : examples.schema.columns) {
      const bool is_label = (column == name && !parse_number(name)) || folded(column) == "label";
      require(examples.schema.left_out.contains(i++) || !is_label,
              "the examples' own column \"{}\" looks like these labels too; leave it out with --ignore", column);
    }
    const Table::Column& ids = table.columns()[0];
    for (int64_t row = 0; table.columns().size() == 2 && row < std::ssize(examples.ids); ++row) {
      require(ids.codes[row] >= 0 && spelling_key(ids.categories[ids.codes[row]]) == spelling_key(examples.ids[row]),
              "line {} is not for the example \"{}\"; put both files in one order", table.line(row), examples.ids[row]);
    }
    return labels_in(table, table.columns().size() - 1);
  });
}

}  // namespace backtape::data
