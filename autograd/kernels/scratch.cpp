#include <backtape/autograd/kernels/pool.h>
#include <backtape/autograd/kernels/scratch.h>

#include <memory>

namespace backtape::kernels {
namespace {

struct alignas(pool::kAlignment) Stack {
  std::byte bytes[std::size_t{2} << 20];
  std::size_t used = 0;
};

Stack& thread_stack() {
  static thread_local const std::unique_ptr<Stack> stack = std::make_unique_for_overwrite<Stack>();
  return *stack;
}

}  // namespace

Scratch::Scratch(std::int64_t bytes)
    : bytes_((static_cast<std::size_t>(bytes) + pool::kAlignment - 1) / pool::kAlignment * pool::kAlignment) {
  Stack& stack = thread_stack();
  on_stack_ = stack.used + bytes_ <= sizeof stack.bytes;
  data_ = on_stack_ ? stack.bytes + stack.used : pool::allocate(bytes_);
  if (on_stack_) stack.used += bytes_;
}

Scratch::~Scratch() {
  if (on_stack_) {
    thread_stack().used -= bytes_;
  } else {
    pool::release(data_, bytes_);
  }
}

}  // namespace backtape::kernels
