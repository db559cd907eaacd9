#pragma once

// What the apps print: lines for people, a progress bar, and one JSON object on request.

#include <backtape/nn/train.h>

#include <nlohmann/json_fwd.hpp>

#include <chrono>

namespace backtape::app {

using Json = nlohmann::ordered_json;

/// Exit status 2.
struct UsageError : Error {
  using Error::Error;
};

class Console {
 public:
  /// Standard output then holds the result alone, and lines for people go to standard error.
  bool json = false;
  bool silent = false;

  template <class... Args>
  void say(fmt::format_string<const Args&...> format, const Args&... arguments) {
    print_line(fmt::format(format, arguments...));
  }
  void print_result(const Json& result) const;

  /// Redraws the bar, on a terminal only, and at most twenty times a second.
  void show_bar(std::string_view title, int64_t done, int64_t all, std::string_view remark = "");
  void show_progress(const nn::Progress& progress, int64_t batches, int64_t epochs);
  void show_epoch(const nn::History& history, int64_t epochs, std::string_view validation_name);
  void clear_bar();

 private:
  void print_line(const std::string& line);
  bool is_time_to_redraw() const;

  bool bar_shown_ = false;
  std::chrono::steady_clock::time_point next_redraw_;
};

/// Text from a file or a file's name, with the control characters that a terminal would obey made visible.
std::string printable(std::string_view text);

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace backtape::app
