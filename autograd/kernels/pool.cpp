#include <backtape/autograd/error.h>
#include <backtape/autograd/kernels/platform.h>
#include <backtape/autograd/kernels/pool.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>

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
constexpr size_t kThreadBytesPerClass = kMiB;
constexpr size_t kIdleAllowance = 32 * kMiB;

// Size classes: multiples of 64 bytes up to 512, then four to each doubling.
constexpr size_t class_of(size_t bytes) {
  if (bytes <= 512) return (std::max<size_t>(bytes, 1) - 1) / 64;
  const auto shift = static_cast<size_t>(std::bit_width(bytes - 1)) - 3;
  return 4 * (shift - 6) + ((bytes - 1) >> shift);
}
constexpr size_t size_of(size_t size_class) {
  return size_class < 8 ? 64 * (size_class + 1) : (size_class % 4 + 5) << (size_class / 4 + 5);
}
static_assert(size_of(class_of(513)) == 640 && size_of(class_of(1024)) == 1024 && class_of(513) == 8);

constexpr size_t kThreadClasses = class_of(size_t{32} * 1024) + 1;
constexpr size_t kClasses = class_of(kLargestBlock) + 1;

/// A stack of idle blocks, linked through their first words.
struct FreeList {
  void* top = nullptr;
  size_t bytes = 0;

  void push(void* block, size_t size) {
    *static_cast<void**>(block) = top;
    top = block;
    bytes += size;
  }
  void* pop(size_t size) {
    void* block = top;
    top = *static_cast<void**>(block);
    bytes -= size;
    return block;
  }
};

void* allocate_from_system(size_t size) {
  const bool huge = size >= 2 * kHugePage;
  void* block = nullptr;
  require(posix_memalign(&block, huge ? kHugePage : kAlignment, size) == 0,
          "out of memory: cannot allocate {} bytes", size);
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
      block = lists_[size_class].pop(size);
      idle_ -= size;
    } else {
      const size_t peak = std::max(peak_, in_use_ + size);
      shrink_to(peak + peak / 2 + kIdleAllowance - in_use_ - size);
      block = allocate_from_system(size);
    }
    last_use_[size_class] = ++clock_;
    in_use_ += size;
    peak_ = std::max(peak_, in_use_);
    return block;
  }

  void give(void* block, size_t size_class) {
    const size_t size = size_of(size_class);
    const std::lock_guard lock(mutex_);
    lists_[size_class].push(block, size);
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

 private:
  /// Frees the classes that were asked for longest ago.
  void shrink_to(size_t allowed) {
    while (idle_ > allowed) {
      size_t oldest = kClasses;
      for (size_t c = 0; c < kClasses; ++c) {
        if (lists_[c].top != nullptr && (oldest == kClasses || last_use_[c] < last_use_[oldest])) oldest = c;
      }
      while (idle_ > allowed && lists_[oldest].top != nullptr) {
        std::free(lists_[oldest].pop(size_of(oldest)));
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

struct ThreadCache {
  std::array<FreeList, kThreadClasses> lists;
  size_t class_limit = 0;  // zero before the thread's first use and after its end
  bool opened = false;
  std::int64_t allocated = 0;
};
constinit thread_local ThreadCache cache;

void drain_thread_cache() {
  for (size_t c = 0; c < kThreadClasses; ++c) {
    while (cache.lists[c].top != nullptr) shared().give(cache.lists[c].pop(size_of(c)), c);
  }
}

void open_thread_cache() {
  struct Closer {
    ~Closer() {
      cache.class_limit = 0;
      drain_thread_cache();
    }
  };
  static thread_local const Closer closer;
  cache.opened = true;
  cache.class_limit = kThreadBytesPerClass;
}

[[gnu::noinline]] void* allocate_slowly(size_t bytes) {
  require(bytes <= kLargestBlock, "out of memory: cannot allocate {} bytes", bytes);
  if (!kRecycle) return allocate_from_system(std::max<size_t>(bytes, 1));
  if (!cache.opened) open_thread_cache();
  return shared().take(class_of(bytes));
}

}  // namespace

void* allocate(size_t bytes) {
  const size_t size_class = class_of(bytes);
  const bool cached = size_class < kThreadClasses && cache.lists[size_class].top != nullptr;
  void* block = cached ? cache.lists[size_class].pop(size_of(size_class)) : allocate_slowly(bytes);
  cache.allocated += static_cast<std::int64_t>(bytes);
  return block;
}

void release(void* block, size_t bytes) noexcept {
  cache.allocated -= static_cast<std::int64_t>(bytes);
  const size_t size_class = class_of(bytes);
  if (!kRecycle) {
    std::free(block);
  } else if (size_class < kThreadClasses && cache.lists[size_class].bytes < cache.class_limit) {
    cache.lists[size_class].push(block, size_of(size_class));
  } else {
    shared().give(block, size_class);
  }
}

}  // namespace pool

void empty_cache() {
  pool::drain_thread_cache();
  pool::shared().clear();
}

std::int64_t memory_allocated() { return pool::cache.allocated; }
std::int64_t memory_cached() { return static_cast<std::int64_t>(pool::shared().idle()); }

}  // namespace backtape
