#pragma once

#include <fmt/format.h>

#include <stdexcept>

namespace backtape {

/// The base of every exception that backtape throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {
[[noreturn]] void throw_error(fmt::string_view format, fmt::format_args arguments);
}

/// Throws an Error. Inside an op, the message gains the op's name and its caller's file and line.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> format, const Args&... arguments) {
#if FMT_VERSION >= 100000
  detail::throw_error(format.get(), fmt::make_format_args(arguments...));
#else
  detail::throw_error(format, fmt::make_format_args(arguments...));
#endif
}

/// Calls `fail` unless the condition holds.
template <class... Args>
void require(bool condition, fmt::format_string<const Args&...> format, const Args&... arguments) {
  if (!condition) [[unlikely]] {
    fail<Args...>(format, arguments...);
  }
}

namespace detail {
/// A base for fmt formatters of the types that have a `to_string`.
struct ToStringFormatter : fmt::formatter<fmt::string_view> {
  auto format(const auto& value, fmt::format_context& context) const {
    return fmt::formatter<fmt::string_view>::format(to_string(value), context);
  }
};
}  // namespace detail

}  // namespace backtape
