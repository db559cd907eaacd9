#pragma once

#include <backtape/data/path.h>

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

struct gzFile_s;

namespace backtape::data {

/// Reads a text file, plain, gzipped or alone in a zip, a piece at a time. UTF-16 with a byte-order mark becomes UTF-8.
class TextFile {
 public:
  explicit TextFile(const Path& path);
  /// Text in memory, which must outlive it.
  TextFile(const char* text, std::size_t size) : whole_(std::in_place, text, size) {}
  TextFile(const TextFile&) = delete;
  TextFile& operator=(const TextFile&) = delete;

  /// The first piece, and whether it is all.
  std::pair<std::string_view, bool> start();
  struct Extent {
    std::size_t bytes;
    std::size_t lines;
  };
  /// From the first piece, with some to spare. A large gzipped file has more.
  Extent estimate();
  void for_each_piece(const std::function<void(std::string_view)>& visit);

 private:
  std::string_view read();
  void rewind();

  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_{nullptr, nullptr};
  std::unique_ptr<char[]> piece_;
  std::size_t stored_ = 0;  // bytes on disk
  std::int64_t unpacked_ = 0;
  bool was_measured_ = false;
  std::string held_;
  std::optional<std::string_view> whole_;
};

/// The text with its accents composed, if it is UTF-8, and without spaces of any kind at its ends.
std::string tidied(std::string_view text);

/// The text with its accents composed, or nothing if it is not UTF-8.
std::optional<std::string> normalized(std::string_view text);

/// Only ASCII letters change.
std::string lower_case(std::string_view text);

/// What is left of UTF-8 text without letter case, the width of its letters and a closing full stop.
std::string folded(std::string_view text);

}  // namespace backtape::data
