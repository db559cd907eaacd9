#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/detail/pool.h>

#include <cstdlib>

namespace backtape::kernels {
namespace {

constexpr std::size_t kStackBytes = std::size_t{2} << 20;

}  // namespace

void Scratch::prepare() noexcept {
  pool::open_thread_cache();
  pool::cache.scratch = static_cast<std::byte*>(std::aligned_alloc(pool::kAlignment, kStackBytes));
}

Scratch::Scratch(std::int64_t bytes)
    : bytes_((static_cast<std::size_t>(bytes) + pool::kAlignment - 1) / pool::kAlignment * pool::kAlignment) {
  pool::ThreadCache& cache = pool::cache;
  if (cache.scratch == nullptr) prepare();
  on_stack_ = cache.scratch != nullptr && cache.scratch_used + bytes_ <= kStackBytes;
  data_ = on_stack_ ? cache.scratch + cache.scratch_used : pool::allocate(bytes_);
  if (on_stack_) cache.scratch_used += bytes_;
}

Scratch::~Scratch() {
  if (on_stack_) {
    pool::cache.scratch_used -= bytes_;
  } else {
    pool::release(data_, bytes_);
  }
}

}  // namespace backtape::kernels
