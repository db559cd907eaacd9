#include <backtape/data/files.h>
#include <backtape/data/text.h>

#include <iconv.h>
#include <zlib.h>

#include <optional>
#include <system_error>

namespace backtape::data {
namespace {

std::optional<std::string> to_utf8(std::string text, const char* encoding) {
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open("UTF-8", encoding), iconv_close);
  std::string result(2 * text.size(), 0);
  char* from = text.data();
  char* to = result.data();
  size_t unread = text.size();
  size_t room = result.size();
  if (iconv(converter.get(), &from, &unread, &to, &room) != 0) return std::nullopt;
  result.resize(result.size() - room);
  return result;
}

}  // namespace

bool is_utf8(std::string_view text) { return to_utf8(std::string(text), "UTF-8").has_value(); }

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
  auto text = to_utf8(std::move(whole), "UTF-16");
  if (!text) fail("its UTF-16 text is damaged");
  return converted_ = std::move(*text);
}

}  // namespace backtape::data
