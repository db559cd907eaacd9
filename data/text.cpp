#include <backtape/data/files.h>
#include <backtape/data/text.h>

#include <iconv.h>
#include <utf8proc.h>
#include <zlib.h>

#include <algorithm>
#include <cctype>
#include <optional>
#include <system_error>

namespace backtape::data {
namespace {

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

std::optional<std::string> normalized(std::string_view text) { return mapped(text, 0); }

std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return lower;
}

std::string folded(std::string_view text) {
  if (text.ends_with('.')) text.remove_suffix(1);
  return mapped(text, UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE).value_or("");
}

TextFile::TextFile(const Path& path)
    : file_(gzopen(path.c_str(), "rb"), gzclose), piece_(std::make_unique_for_overwrite<char[]>(kPiece)) {
  if (!file_) fail("cannot read it: {}", std::generic_category().message(errno));
}

std::string_view TextFile::read() {
  const int size = gzread(file_.get(), piece_.get(), kPiece);
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) fail("cannot read it: {}", std::generic_category().message(errno));
  require(status == Z_OK, "its gzip data is cut short or damaged");
  require_no_bomb(gzoffset(file_.get()), unpacked_ += size);
  return {piece_.get(), static_cast<size_t>(size)};
}

std::string_view TextFile::next() {
  const bool is_first = unpacked_ == 0;
  std::string_view piece = read();
  if (!is_first || !(piece.starts_with("\xFF\xFE") || piece.starts_with("\xFE\xFF"))) return piece;
  std::string whole;
  for (; !piece.empty(); piece = read()) whole += piece;
  auto text = from_utf16(std::move(whole));
  if (!text) fail("its UTF-16 text is damaged");
  return converted_ = std::move(*text);
}

}  // namespace backtape::data
