#pragma once

// The flags and the exit statuses that the apps share.

#include <CLI/CLI.hpp>

#include "apps/common/console.h"

namespace backtape::app {

/// Adds --json and --threads.
void add_common_flags(CLI::App& command, Console& console);

/// Adds --hidden, a list such as 32,16.
CLI::Option* add_hidden_flag(CLI::App& command, std::vector<int64_t>& widths);

/// Checks that a number is finite, at least `lowest` (or above it), and at most `highest`.
CLI::Validator at_least(double lowest, double highest = 1e15);
CLI::Validator above(double lowest, double highest = 1e15);

/// Checks a name with `accept`, whose Error becomes the message.
CLI::Validator known_name(const std::function<void(const std::string&)>& accept);
CLI::Validator optimizer_name();

/// Parses the arguments and calls `work`. Returns its status, or 1 for an Error and 2 for wrong usage.
int run(CLI::App& program, Console& console, int argc, const char* const* argv, const std::function<int()>& work);

}  // namespace backtape::app
