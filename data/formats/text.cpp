#include <backtape/data/formats/gzip.h>
#include <backtape/data/formats/text.h>
#include <backtape/data/formats/zip.h>

#include <iconv.h>
#include <utf8proc.h>
#include <zlib.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <optional>
#include <system_error>

namespace backtape::data {
namespace {

constexpr size_t kPiece = size_t{8} << 20;

bool is_ascii(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char letter) { return letter < 128; });
}

bool is_utf16(std::string_view text) { return text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"); }

std::string_view without_mark(std::string_view text) { return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0); }

std::string zipped_text(const Path& path) {
  const std::vector<std::string> names = zipped_names(path);
  const bool is_workbook = std::ranges::any_of(
      names, [](const std::string& name) { return name.starts_with("xl/") || name == "content.xml"; });
  require(!is_workbook, "it is a spreadsheet's workbook; save the sheet as CSV");
  require(names.size() == 1, "it holds {} files; unzip it first", names.size());
  return std::string(bytes_of(read_zip(path).begin()->second));
}

std::optional<std::string> from_utf16(std::string text) {
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open("UTF-8", "UTF-16"), iconv_close);
  std::string result(2 * text.size(), 0);
  char* from = text.data();
  char* to = result.data();
  size_t unread = text.size();
  size_t room = result.size();
  if (iconv(converter.get(), &from, &unread, &to, &room) != 0) return std::nullopt;
  result.resize(result.size() - room);
  return result;
}

std::optional<std::string> mapped(std::string_view text, int options) {
  utf8proc_uint8_t* result = nullptr;
  const auto size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &result,
                                 static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | options));
  const std::unique_ptr<void, void (*)(void*)> owner(result, std::free);
  return size < 0 ? std::nullopt : std::optional(std::string(result, result + size));
}

}  // namespace

std::optional<std::string> normalized(std::string_view text) {
  return is_ascii(text) ? std::string(text) : mapped(text, 0);
}

std::string tidied(std::string_view text) {
  static constexpr std::string_view kSpaces[] = {" ", "\t", "\u00A0", "\u200B", "\u202F", "\u3000", "\uFEFF"};
  for (size_t size = 0; std::exchange(size, text.size()) != text.size();) {
    for (const std::string_view space : kSpaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return normalized(text).value_or(std::string(text));
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return lower;
}

std::string folded(std::string_view text) {
  if (text.ends_with('.')) text.remove_suffix(1);
  if (is_ascii(text)) return lower_case(text);
  return mapped(text, UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE).value_or(std::string(text));
}

TextFile::TextFile(const Path& path) {
  std::error_code unknown;
  require(!std::filesystem::is_other(path.c_str(), unknown), "it is a pipe or a device, not a regular file");
  if (is_zip(path)) {
    held_ = zipped_text(path);
  } else {
    file_ = {gzopen(path.c_str(), "rb"), gzclose};
    if (!file_) fail("cannot read it: {}", std::generic_category().message(errno));
    stored_ = std::filesystem::file_size(path.c_str(), unknown);
    piece_ = std::make_unique_for_overwrite<char[]>(kPiece);
    std::string_view piece = read();
    require(!piece.starts_with("\xD0\xCF\x11\xE0"), "it is a spreadsheet's workbook; save the sheet as CSV");
    if (!is_utf16(piece) && piece.size() == kPiece) return;
    for (; !piece.empty(); piece = read()) held_ += piece;
  }
  if (is_utf16(held_)) {
    auto text = from_utf16(std::move(held_));
    if (!text) fail("its UTF-16 text is damaged");
    held_ = std::move(*text);
  }
  whole_ = held_;
}

std::string_view TextFile::read() {
  const int size = gzread(file_.get(), piece_.get(), kPiece);
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) fail("cannot read it: {}", std::generic_category().message(errno));
  require(status == Z_OK, "its gzip data is cut short or damaged");
  require_no_bomb(gzoffset(file_.get()), unpacked_ += size);
  if (size == 0) unpacked_ = 0;
  return {piece_.get(), static_cast<size_t>(size)};
}

void TextFile::rewind() {
  require(gzrewind(file_.get()) == 0, "cannot read it again");
  unpacked_ = 0;
}

std::pair<std::string_view, bool> TextFile::start() {
  if (whole_) return {without_mark(*whole_), true};
  if (unpacked_ != kPiece) rewind(), read();
  return {without_mark({piece_.get(), kPiece}), false};
}

TextFile::Extent TextFile::estimate() {
  const std::string_view piece = start().first;
  const size_t bytes = whole_ ? piece.size() : std::max(stored_, piece.size());
  const std::string_view sample = piece.substr(0, std::max<size_t>(1 << 20, 4 * piece.find('\n')));
  const size_t lines = (std::ranges::count(sample, '\n') + 1) * bytes / std::max<size_t>(sample.size(), 1);
  return {bytes, lines + lines / 4};
}

void TextFile::for_each_piece(const std::function<void(std::string_view)>& visit) {
  for (std::string_view piece = start().first; !piece.empty(); piece = whole_ ? std::string_view() : read()) {
    // What may be a bomb is unpacked to its end first, which is quick and takes no memory.
    if (!whole_ && unpacked_ > kLargestRatio * gzoffset(file_.get()) && !std::exchange(was_measured_, true)) {
      const int64_t reached = unpacked_;
      while (!read().empty()) continue;
      for (piece = start().first; unpacked_ < reached && !piece.empty();) piece = read();
    }
    visit(piece);
  }
}

}  // namespace backtape::data
