#include <backtape/autograd/ops.h>
#include <backtape/data/files.h>
#include <backtape/data/table.h>
#include <backtape/data/table_layout.h>
#include <backtape/data/text.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <map>

namespace backtape::data {
namespace {

constexpr size_t kMaxClasses = 100'000;

/// Up to three digits, as nearly every cell of a table of pixels is; or else −1.
int small_whole_number(std::string_view cell) {
  if (cell.empty() || cell.size() > 3) return -1;
  int number = 0;
  for (const char letter : cell) {
    if (letter < '0' || letter > '9') return -1;
    number = 10 * number + letter - '0';
  }
  return number;
}

/// A column that holds, or may hold, the labels.
class LabelColumn {
 public:
  explicit LabelColumn(size_t place) : column(place) {}

  void add(std::string_view cell, int64_t line) {
    if (!fault.empty()) return;
    auto known = numbers_.find(cell);
    if (known == numbers_.end()) {
      fault = admit(cell, line);
      known = numbers_.emplace(cell, std::ssize(numbers_)).first;
    }
    indices_.push_back(static_cast<std::int32_t>(known->second));
  }

  /// How many it would give; none if it is unfit, or if its values hardly repeat, as a measurement's do.
  size_t classes() const {
    return fault.empty() && spellings_.size() <= std::max<size_t>(2, indices_.size() / 2) ? spellings_.size() : 0;
  }
  Labels labels() const { return renumbered({tensor(indices_), names_}, sorted_classes(names_)); }

  size_t column;
  std::string fault;  // why it cannot hold labels

 private:
  std::string admit(std::string_view cell, int64_t line) {
    if (cell.empty()) return fmt::format("line {} has no label", line);
    const std::optional<std::string> text = normalized(cell);
    if (!text) return fmt::format("the label on line {} is not UTF-8; save the table as \"CSV UTF-8\"", line);
    if (names_.size() == kMaxClasses)
      return fmt::format("by line {} there are more than {} classes", line, kMaxClasses);
    std::string& name = names_.emplace_back(*text);
    if (const auto number = parse_number(cell); number && std::isalpha(static_cast<unsigned char>(cell.back())) == 0) {
      if (*number != std::floor(*number) || std::abs(*number) > 0x1p53)
        return fmt::format("the label {} on line {} is not a class", cell, line);
      name = std::to_string(static_cast<int64_t>(*number));
    }
    // Single letters are classes in either case.
    const std::string& first = spellings_.try_emplace(name.size() > 1 ? folded(name) : name, name).first->second;
    return first == name ? ""
                         : fmt::format(R"(the label "{}" on line {} differs from "{}" only in letter case or form)",
                                       name, line, first);
  }

  std::map<std::string, int64_t, std::less<>> numbers_;
  std::map<std::string, std::string> spellings_;
  std::vector<std::string> names_;
  std::vector<std::int32_t> indices_;  // half the memory, for tables of very many short rows
};

class TableReader {
 public:
  TableReader(TableLayout layout, size_t first_bytes)
      : layout_(std::move(layout)), labels_(layout_.labels.begin(), layout_.labels.end()) {
    for (size_t column = layout_.begin; column < layout_.end; ++column) {
      const bool is_label = labels_.size() == 1 && column == labels_[0].column;
      if (!is_label && !std::ranges::binary_search(layout_.blanks, column)) features_.push_back(column);
    }
    const auto width = std::ssize(features_);
    require(width > 0, "it has no column besides the label");
    band_ = zeros({1 + std::min<int64_t>(1 << 18, static_cast<int64_t>(first_bytes)) / width, width});
  }

  void add_row(Cells cells, int64_t line) {
    if (line < layout_.first_line) return;
    const bool has_extra =
        cells.size() > layout_.end && !std::ranges::all_of(cells.subspan(layout_.end), &std::string_view::empty);
    require(cells.size() >= layout_.end && !has_extra, "line {} has {} cells, and the table has {} columns", line,
            cells.size(), layout_.end);
    float* value = detail::data<float>(band_) + band_rows_ * band_.size(1);
    for (const size_t column : features_) {
      const int whole = small_whole_number(cells[column]);
      *value++ = whole >= 0 ? static_cast<float>(whole) : number_in(cells[column], line, column);
    }
    for (const size_t column : layout_.blanks)
      require(cells[column].empty(), "line {} has a value in column {}, which was empty", line, column + 1);
    for (LabelColumn& label : labels_) label.add(cells[label.column], line);
    if (labels_.size() == 1) require(labels_[0].fault.empty(), "{}", labels_[0].fault);
    if (++band_rows_ == band_.size(0)) close_band();
  }

  Examples finish() {
    require(commas_.doubtful.empty() || commas_.sure,
            "{} could have a decimal comma or a thousands separator; save the numbers without separators",
            commas_.doubtful);
    close_band();
    Slice used;
    if (labels_.size() == 2) {
      const bool is_first = label_is_first();
      labels_.erase(labels_.begin() + (is_first ? 1 : 0));
      used = is_first ? Slice(1) : Slice(0, -1);
      std::erase(features_, labels_[0].column);
    }
    for (Tensor& band : bands_) band = band[{Slice(), used}];
    Tensor values = cat(bands_);
    bands_.clear();
    Examples examples{.inputs = as_inputs(values), .notes = layout_.notes};
    for (size_t i = 0; i < features_.size() && !layout_.names.empty(); ++i) {
      const std::optional<std::string> name = normalized(layout_.names[features_[i]]);
      if (!name) fail("the name of column {} is not UTF-8; save the table as \"CSV UTF-8\"", features_[i] + 1);
      examples.columns.push_back(*name);
    }
    if (labels_.empty()) return examples;
    examples.labels = labels_[0].labels();
    examples.notes.push_back("the label is " + layout_.describe(labels_[0].column));
    return examples;
  }

 private:
  float number_in(std::string_view cell, int64_t line, size_t column) {
    const auto place = [&] {
      return fmt::format("\"{}\" on line {}, {},", cell.substr(0, 40), line, layout_.describe(column));
    };
    const std::optional<double> number = parse_number(cell);
    if (!number || !(std::abs(*number) <= FLT_MAX))
      fail("{} is {}", place(), cell.empty() ? "missing" : "not a finite number");

    if (const size_t comma = cell.find(','); comma != std::string_view::npos) {
      const size_t digits = cell.find_first_not_of("+-");
      const bool could_group = cell.size() == comma + 4 && comma - digits <= 3 && cell[digits] != '0';
      if (could_group && commas_.doubtful.empty()) commas_.doubtful = place();
      commas_.sure |= !could_group;
      commas_.seen = true;
    }
    has_points_ |= cell.find('.') != std::string_view::npos;
    if (has_points_ && commas_.seen)
      fail("from {} numbers have both points and commas; save them without thousands separators", place());
    return static_cast<float>(*number);
  }

  /// Keeps the band as bytes if that loses nothing.
  void close_band() {
    const Tensor filled = band_[Slice(0, std::exchange(band_rows_, 0))];
    const Tensor bytes = filled.to(kUInt8);
    bands_.push_back(equal(bytes, filled) ? bytes : filled.clone());
  }

  bool label_is_first() const {
    const auto [first, last] = std::pair(labels_[0].classes(), labels_[1].classes());
    if ((first > 1) != (last > 1)) return first > 1;
    // Beside pixels, the label is the column with far fewer values.
    if (first > 1 && is_picture_width(features_.size() - 1) && std::max(first, last) > 2 * std::min(first, last))
      return first < last;
    fail(
        "{} the first {} the last column could hold the classes; name the label's column (--label NAME, "
        "first or last)",
        first > 1 ? "both" : "neither", first > 1 ? "and" : "nor");
  }

  TableLayout layout_;
  std::vector<LabelColumn> labels_;
  std::vector<size_t> features_;
  Tensor band_;
  int64_t band_rows_ = 0;
  std::vector<Tensor> bands_;
  bool has_points_ = false;
  struct {
    bool seen = false;
    bool sure = false;     // one of them cannot be a thousands separator
    std::string doubtful;  // the first that can
  } commas_;
};

/// It also takes a byte-order mark off the piece.
TableLayout layout_of(std::string_view& first_piece, const std::string& label) {
  const bool is_whole = first_piece.size() != TextFile::kPiece;
  if (first_piece.starts_with("\xEF\xBB\xBF")) first_piece.remove_prefix(3);
  return find_layout(first_piece, is_whole, label);
}

/// `next()` gives the text in pieces of TextFile::kPiece bytes, then a shorter one, then nothing.
Examples read_pieces(const std::function<std::string_view()>& next, const std::string& label) {
  std::string_view piece = next();
  const TableLayout layout = layout_of(piece, label);
  TableReader reader(layout, piece.size());
  CsvSplitter splitter(
      layout.separator, [&](Cells cells, int64_t line) { reader.add_row(cells, line); }, 2 * piece.size());
  for (; !piece.empty(); piece = next()) splitter.feed(piece);
  splitter.finish();
  return reader.finish();
}

}  // namespace

Examples parse_table(std::string_view text, const std::string& label) {
  return read_pieces(
      [&] {
        return std::exchange(text, text.substr(std::min(text.size(), TextFile::kPiece))).substr(0, TextFile::kPiece);
      },
      label);
}

int64_t count_columns(const Path& path) {
  return naming(path, [&] {
    TextFile file(path);
    std::string_view piece = file.next();
    const TableLayout layout = layout_of(piece, "none");
    return static_cast<int64_t>(layout.width());
  });
}

Examples read_table(const Path& path, const std::string& label) {
  return naming(path, [&] {
    TextFile file(path);
    return read_pieces([&] { return file.next(); }, label);
  });
}

}  // namespace backtape::data
