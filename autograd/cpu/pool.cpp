#include <backtape/autograd/cpu/platform.h>
#include <backtape/autograd/error.h>
#include <backtape/autograd/memory.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace backtape {
namespace pool {
namespace {

using std::size_t;

// AddressSanitizer finds leaks and stale pointers only in blocks that are not recycled.
#ifdef BACKTAPE_NO_RECYCLING
constexpr bool kRecycle = false;
#else
constexpr bool kRecycle = true;
#endif

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kHugePage = 2 * kMiB;
constexpr size_t kLargestBlock = size_t{1} << 46;
constexpr size_t kThreadBytesPerClass = 2 * kMiB;
constexpr size_t kIdleAllowance = 32 * kMiB;

constexpr size_t size_of(size_t size_class) {
  return size_class < 8 ? 64 * (size_class + 1) : (size_class % 4 + 5) << (size_class / 4 + 5);
}
static_assert(size_of(class_of(513)) == 640 && size_of(class_of(1024)) == 1024 && class_of(513) == 8);

constexpr size_t kClasses = class_of(kLargestBlock) + 1;

/// Null if the system has no room.
void* allocate_from_system(size_t size) {
  const bool huge = size >= 2 * kHugePage;
  void* block = nullptr;
  if (posix_memalign(&block, huge ? kHugePage : kAlignment, size) != 0) return nullptr;
  if (huge) platform::prefer_huge_pages(block, size);
  return block;
}

/// Blocks shared by all threads. It keeps at most 1.5 times the peak in use, plus a fixed allowance.
class SharedPool {
 public:
  void* take(size_t size_class) {
    const size_t size = size_of(size_class);
    const std::lock_guard lock(mutex_);
    void* block = nullptr;
    if (lists_[size_class].top != nullptr) {
      block = lists_[size_class].pop();
      idle_ -= size;
    } else {
      const size_t peak = std::max(peak_, in_use_ + size);
      shrink_to(peak + peak / 2 + kIdleAllowance - in_use_ - size);
      block = allocate_from_system(size);
      if (block == nullptr) return nullptr;
    }
    last_use_[size_class] = ++clock_;
    in_use_ += size;
    peak_ = std::max(peak_, in_use_);
    return block;
  }

  void give(void* block, size_t size_class) {
    const size_t size = size_of(size_class);
    const std::lock_guard lock(mutex_);
    lists_[size_class].push(block);
    in_use_ -= size;
    idle_ += size;
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    shrink_to(0);
    peak_ = in_use_;
  }

  size_t idle() {
    const std::lock_guard lock(mutex_);
    return idle_;
  }

  std::mutex& mutex() { return mutex_; }

 private:
  /// Frees the classes that were asked for longest ago.
  void shrink_to(size_t allowed) {
    while (idle_ > allowed) {
      size_t oldest = kClasses;
      for (size_t c = 0; c < kClasses; ++c) {
        if (lists_[c].top != nullptr && (oldest == kClasses || last_use_[c] < last_use_[oldest])) oldest = c;
      }
      while (idle_ > allowed && lists_[oldest].top != nullptr) {
        std::free(lists_[oldest].pop());
        idle_ -= size_of(oldest);
      }
    }
  }

  std::mutex mutex_;
  std::array<FreeList, kClasses> lists_;
  std::array<std::uint64_t, kClasses> last_use_{};
  std::uint64_t clock_ = 0;
  size_t idle_ = 0;
  size_t in_use_ = 0;
  size_t peak_ = 0;
};

SharedPool& shared() {
  static auto* const pool = new SharedPool;  // never destroyed: static tensors may outlive any destructor
  return *pool;
}

void drain_thread_cache() {
  for (size_t c = 0; c < ThreadCache::kClasses; ++c) {
    while (cache.lists[c].top != nullptr) shared().give(cache.lists[c].pop(), c);
  }
}

void close_thread_cache() {
  std::ranges::fill(cache.limits, 0);
  drain_thread_cache();
  std::free(std::exchange(cache.scratch, nullptr));
}

// After fork the child has only this thread, so no other may hold the lock at that moment.
[[gnu::constructor]] void guard_against_fork() {
  const auto unlock = [] { shared().mutex().unlock(); };
  platform::around_fork([] { shared().mutex().lock(); }, unlock, unlock);
}

}  // namespace

constinit thread_local ThreadCache cache;

void open_thread_cache() noexcept {
  if (cache.limits[0] != 0) return;
  platform::at_thread_exit(close_thread_cache);
  for (size_t c = 0; kRecycle && c < ThreadCache::kClasses; ++c) cache.limits[c] = kThreadBytesPerClass / size_of(c);
}

void* allocate_shared(size_t bytes) {
  open_thread_cache();
  for (int attempt = 0; attempt < 2 && bytes <= kLargestBlock; ++attempt) {
    if (attempt > 0) empty_cache();
    void* const block = kRecycle ? shared().take(class_of(bytes)) : allocate_from_system(std::max<size_t>(bytes, 1));
    if (block != nullptr) return block;
  }
  fail("out of memory: cannot allocate {} bytes", bytes);
}

void release_shared(void* block, size_t bytes) noexcept {
  kRecycle ? shared().give(block, class_of(bytes)) : std::free(block);
}

}  // namespace pool

void empty_cache() {
  pool::drain_thread_cache();
  pool::shared().clear();
  platform::trim_heap();
}

std::int64_t memory_allocated() { return pool::cache.allocated; }
std::int64_t memory_cached() { return static_cast<std::int64_t>(pool::shared().idle()); }

}  // namespace backtape
