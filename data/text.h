#pragma once

#include <backtape/data/path.h>

#include <memory>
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

bool is_utf8(std::string_view text);

}  // namespace backtape::data
