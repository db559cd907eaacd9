#include "apps/common/console.h"

#include <nlohmann/json.hpp>
#include <unistd.h>

#include <cmath>

namespace backtape::app {

std::string printable(std::string_view text) {
  std::string shown;
  for (const char letter : text) {
    const bool is_control = letter != '\n' && letter != '\t' && std::iscntrl(static_cast<unsigned char>(letter)) != 0;
    shown += is_control ? fmt::format("\\x{:02x}", static_cast<int>(letter)) : std::string(1, letter);
  }
  return shown;
}

void Console::clear_bar() {
  if (std::exchange(bar_shown_, false)) fmt::print(stderr, "\r\x1b[K");
}

void Console::print_line(const std::string& line) {
  if (silent) return;
  clear_bar();
  std::FILE* const stream = json ? stderr : stdout;
  fmt::print(stream, "{}\n", printable(line));
  std::fflush(stream);
}

void Console::print_result(const Json& result) const {
  if (json) fmt::print("{}\n", result.dump(-1, ' ', false, Json::error_handler_t::replace));
}

bool Console::is_time_to_redraw() const {
  static const bool on_terminal = isatty(STDERR_FILENO) != 0;
  return !silent && on_terminal && std::chrono::steady_clock::now() >= next_redraw_;
}

void Console::show_bar(std::string_view title, int64_t done, int64_t all, std::string_view remark) {
  if (!is_time_to_redraw()) return;
  next_redraw_ = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
  constexpr int64_t kWidth = 30;
  fmt::print(stderr, "\r{} [{:.<{}}] {}/{}  {}\x1b[K", title, std::string(kWidth * done / all, '#'), kWidth, done, all,
             remark);
  bar_shown_ = true;
}

void Console::show_progress(const nn::Progress& progress, int64_t batches, int64_t epochs) {
  if (!is_time_to_redraw()) return;
  show_bar(fmt::format("epoch {}/{}", progress.epoch + 1, epochs), progress.batch, batches,
           fmt::format("loss {:.4f}", progress.loss));
}

void Console::show_epoch(const nn::History& history, int64_t epochs, std::string_view validation_name) {
  const auto [training, validation, seconds] = history.epochs.back();
  std::string line = fmt::format("epoch {:{}}/{}  loss {:.4f}  accuracy {:6.2f}%", history.epochs.size(),
                                 std::to_string(epochs).size(), epochs, training.loss, 100 * training.accuracy);
  if (!std::isnan(validation.accuracy)) {
    line += fmt::format("  {0} loss {1:.4f}  {0} accuracy {2:6.2f}%", validation_name, validation.loss,
                        100 * validation.accuracy);
  }
  say("{}  {:.3f} s", line, seconds);
}

}  // namespace backtape::app
