#include <backtape/data/formats/csv.h>

#include <csv.h>

#include <algorithm>

namespace backtape::data {
namespace {

constexpr unsigned char kOptions = CSV_REPALL_NL | CSV_STRICT | CSV_STRICT_FINI;

}  // namespace

CsvSplitter::CsvSplitter(char separator, Visit visit)
    : parser_(new csv_parser, [](csv_parser* parser) { csv_free(parser), delete parser; }),
      visit_(std::move(visit)),
      skips_empty_(separator == ' '),
      text_(std::make_unique_for_overwrite<char[]>(kMaxRowBytes + 1)) {
  csv_init(parser_.get(), kOptions);
  csv_set_delim(parser_.get(), separator);
  csv_set_blk_size(parser_.get(), size_t{1} << 20);
}

void CsvSplitter::on_cell(void* text, size_t size, void* self) noexcept {
  auto& splitter = *static_cast<CsvSplitter*>(self);
  try {
    if (!splitter.error_) splitter.add_cell(static_cast<const char*>(text), size);
  } catch (...) {
    splitter.error_ = std::current_exception();
  }
}

void CsvSplitter::on_row(int terminator, void* self) noexcept {
  auto& splitter = *static_cast<CsvSplitter*>(self);
  try {
    if (!splitter.error_) splitter.end_row(terminator);
  } catch (...) {
    splitter.error_ = std::current_exception();
  }
}

inline void CsvSplitter::add_cell(const char* text, size_t size) {
  if (size == 0 && skips_empty_) return;
  require(used_ + size <= kMaxRowBytes && cells_.size() < kMaxColumns,
          "line {} is past the limit of {} MB or {} columns", line_, kMaxRowBytes >> 20, kMaxColumns);
  char* const copy = &text_[used_];
  // Most cells are too short to repay a call to memcpy.
  for (size_t i = 0; i < std::min<size_t>(size, 3); ++i) copy[i] = text[i];
  if (size > 3) std::copy_n(text, size, copy);
  cells_.emplace_back(copy, size);
  used_ += size;
}

void CsvSplitter::end_row(int terminator) {
  if (used_ > 0) visit_(cells_, line_);
  const bool ends_crlf = after_return_ && terminator == '\n' && cells_.empty();
  line_ += std::count(&text_[0], &text_[used_], '\n') + (ends_crlf ? 0 : 1);
  after_return_ = terminator == '\r';
  cells_.clear();
  used_ = 0;
}

void CsvSplitter::check(bool well_formed) const {
  if (error_) std::rethrow_exception(error_);
  require(well_formed && csv_get_buffer_size(parser_.get()) <= kMaxRowBytes,
          "line {} has a stray or unclosed quote, or a cell of over {} MB", line_, kMaxRowBytes >> 20);
}

void CsvSplitter::feed(std::string_view text) {
  const auto parse = [&](size_t size, unsigned char options) {
    csv_set_opts(parser_.get(), options);
    text.remove_prefix(csv_parse(parser_.get(), text.data(), size, on_cell, on_row, this));
  };
  // A quote inside an unquoted cell is text, as in 10" pot. Any other stray quote could swallow rows.
  for (parse(text.size(), kOptions); text.starts_with('"') && parser_->quoted == 0; parse(text.size(), kOptions)) {
    const size_t left = text.size();
    parse(1, CSV_REPALL_NL);
    check(text.size() < left);
  }
  check(text.empty());
}

void CsvSplitter::finish() { check(csv_fini(parser_.get(), on_cell, on_row, this) == 0); }

std::string csv_cell(std::string_view text) {
  const bool is_formula =
      !text.empty() && std::string_view("=+-@\t\r").find(text[0]) != std::string_view::npos && !parse_number(text);
  std::string cell = (is_formula ? "'" : "") + std::string(text);
  if (cell.find_first_of(",;\"\t\r\n") == std::string::npos) return cell;
  std::string quoted(csv_write(nullptr, 0, cell.data(), cell.size()), 0);
  csv_write(quoted.data(), quoted.size(), cell.data(), cell.size());
  return quoted;
}

}  // namespace backtape::data
