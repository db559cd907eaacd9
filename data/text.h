#pragma once

#include <backtape/data/path.h>

#include <memory>
#include <optional>
#include <string_view>

struct gzFile_s;

namespace backtape::data {

/// Reads a text file, plain or gzipped, a piece at a time. UTF-16 with a byte-order mark becomes UTF-8.
class TextFile {
 public:
  static constexpr std::size_t kPiece = std::size_t{8} << 20;

  explicit TextFile(const Path& path);
  /// Valid until the next call; empty at the end.
  std::string_view next();

 private:
  std::string_view read();

  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  std::unique_ptr<char[]> piece_;
  std::int64_t unpacked_ = 0;
  std::string converted_;
};

/// The text with its accents composed, or nothing if it is not UTF-8.
std::optional<std::string> normalized(std::string_view text);

/// Only ASCII letters change.
std::string lower_case(std::string_view text);

/// What is left of UTF-8 text without letter case, the width of its letters and a closing full stop.
std::string folded(std::string_view text);

}  // namespace backtape::data
