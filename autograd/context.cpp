#include <backtape/autograd/context.h>
#include <backtape/autograd/error.h>
#include <backtape/autograd/wrapper.h>

namespace backtape {

std::string to_string(const Location& where) {
  return where.line() == 0 ? "" : fmt::format("{}:{}", where.file_name(), where.line());
}

namespace detail {

constinit thread_local Context context;

Observer::Observer() : outer(std::exchange(context.observer, this)) {}
Observer::~Observer() { context.observer = outer; }

void notify_produced(const Tensor& value) {
  if (is_hidden(value)) return;  // they see what it wraps
  Observer* const innermost = context.observer;
  const Override untransformed(context.transform, value.impl().wrapper ? context.transform : nullptr);
  const Override unobserved(context.observer, nullptr);  // observers run ops of their own
  for (Observer* observer = innermost; observer != nullptr; observer = observer->outer) {
    observer->produced(value);
  }
}

std::string with_op_and_line(std::string message) {
  if (const OpScope* op = context.op) {
    message = fmt::format("{}{}: {}", op->backward ? "backward of " : "", op->name, message);
    if (op->where.line() != 0) message += fmt::format(" (called at {})", to_string(op->where));
  }
  return message;
}

void throw_error(fmt::string_view format, fmt::format_args arguments) {
  throw Error(with_op_and_line(fmt::vformat(format, arguments)));
}

}  // namespace detail

void OpScope::notify_begin() const {
  for (auto* observer = detail::context.observer; observer != nullptr; observer = observer->outer) {
    observer->begin(*this);
  }
}

void OpScope::notify_end() const noexcept {
  for (auto* observer = detail::context.observer; observer != nullptr; observer = observer->outer) {
    observer->end(*this);
  }
}

}  // namespace backtape
