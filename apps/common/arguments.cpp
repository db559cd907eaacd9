#include "apps/common/arguments.h"

#include <backtape/autograd.h>
#include <backtape/autograd/parallel.h>
#include <backtape/nn/optim/optimizers.h>

namespace backtape::app {
namespace {

CLI::Validator in_range(double lowest, bool lowest_allowed, double highest) {
  const auto check = [=](std::string& text) -> std::string {
    // CLI11 would read 010 as octal.
    while (text.size() > 1 && text[0] == '0' && std::isdigit(static_cast<unsigned char>(text[1])) != 0)
      text.erase(0, 1);
    double value = 0;
    if (!CLI::detail::lexical_cast(text, value)) return fmt::format("\"{}\" is not a number", text);
    if (value > highest) return fmt::format("{} is above the limit of {}", text, highest);
    if (value > lowest || (lowest_allowed && value == lowest)) return "";
    return fmt::format("{} is not {} {}", text, lowest_allowed ? "at least" : "above", lowest);
  };
  return {check, ""};
}

}  // namespace

CLI::Validator at_least(double lowest, double highest) { return in_range(lowest, true, highest); }
CLI::Validator above(double lowest, double highest) { return in_range(lowest, false, highest); }

CLI::Validator known_name(const std::function<void(const std::string&)>& accept) {
  const auto check = [accept](const std::string& name) -> std::string {
    try {
      accept(name);
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  };
  return {check, ""};
}

CLI::Validator optimizer_name() {
  return known_name([](const std::string& name) { nn::make_optimizer(name, {zeros({1}).requires_grad_()}); });
}

void add_common_flags(CLI::App& command, Console& console) {
  command.add_flag("--json", console.json, "Print one JSON object, and nothing else, on standard output");
  command
      .add_option_function<int>("--threads", set_num_threads,
                                "Threads to use; results do not depend on it (default: all cores)")
      ->transform(at_least(1, 1024));
}

CLI::Option* add_hidden_flag(CLI::App& command, std::vector<int64_t>& widths) {
  return command.add_option("--hidden", widths, "Widths of the hidden layers, such as 32,16")
      ->delimiter(',')
      ->type_name("N,N")
      ->transform(at_least(1, 1e6));
}

int run(CLI::App& program, Console& console, int argc, const char* const* argv, const std::function<int()>& work) {
  program.set_version_flag("--version", [&] {
    return fmt::format("{} {} ({} kernels)", program.get_name(), BACKTAPE_VERSION, cpu_capability());
  });
  try {
    cpu_capability();  // refuses a processor that the build does not suit
    program.parse(argc, argv);
    const int status = work();
    require(std::fflush(stdout) == 0 && std::ferror(stdout) == 0, "cannot write to standard output");
    return status;
  } catch (const CLI::ParseError& error) {
    return program.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    console.clear_bar();
    const bool lacks_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    fmt::print(stderr, "{}: {}\n", program.get_name(), lacks_memory ? "out of memory" : printable(error.what()));
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace backtape::app
