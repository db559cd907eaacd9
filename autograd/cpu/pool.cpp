#include <backtape/autograd/cpu/platform.h>
#include <backtape/autograd/error.h>
#include <backtape/autograd/memory.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <new>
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
/// The classes that a tape is made of come from slabs, and pass between those and a thread in batches.
constexpr size_t kSlabClasses = class_of(1024) + 1;
constexpr size_t kThreadBytesPerSlabClass = kMiB / 2;
constexpr size_t kBatch = 32;

constexpr size_t size_of(size_t size_class) {
  return size_class < 8 ? 64 * (size_class + 1) : (size_class % 4 + 5) << (size_class / 4 + 5);
}
static_assert(size_of(class_of(513)) == 640 && size_of(class_of(1024)) == 1024 && class_of(513) == 8);

constexpr size_t kClasses = class_of(kLargestBlock) + 1;

/// Null if the system has no room.
void* allocate_from_system(size_t size) {
  const bool huge = size >= 2 * kHugePage;
  void* block = nullptr;
  if (posix_memalign(&block, huge || size == kHugePage ? kHugePage : kAlignment, size) != 0) return nullptr;
  if (huge) platform::prefer_huge_pages(block, size);
  return block;
}

/// A huge page of small blocks of one class, which starts with this header. It hands them out in the order of their
/// addresses, so a long tape lies in memory as it was recorded, however the last one was freed.
struct Slab {
  static Slab& of(void* block) {
    return *reinterpret_cast<Slab*>(static_cast<std::byte*>(block) -
                                    reinterpret_cast<std::uintptr_t>(block) % kHugePage);
  }
  bool is_full(size_t size) const { return returned == 0 && untouched + size > kHugePage; }
  void* take(size_t size) {
    ++in_use;
    if (returned == 0) return reinterpret_cast<std::byte*>(this) + std::exchange(untouched, untouched + size);
    --returned;
    while (is_returned[first_word] == 0) ++first_word;
    const std::uint64_t word =
        std::exchange(is_returned[first_word], is_returned[first_word] & (is_returned[first_word] - 1));
    return reinterpret_cast<std::byte*>(this) + (64 * first_word + std::countr_zero(word)) * kAlignment;
  }
  void give(void* block) {
    const size_t line = reinterpret_cast<std::uintptr_t>(block) % kHugePage / kAlignment;
    is_returned[line / 64] |= std::uint64_t{1} << line % 64;
    first_word = std::min(first_word, line / 64);
    ++returned, --in_use;
  }
  void join(Slab*& list) {
    next = list;
    if (next != nullptr) next->link = &next;
    *(link = &list) = this;
  }
  void leave() const {
    *link = next;
    if (next != nullptr) next->link = link;
  }

  size_t untouched = sizeof(Slab);
  size_t in_use = 0;
  size_t returned = 0;
  size_t first_word = 0;  // none before it has a bit set
  Slab* next = nullptr;   // among those of its class that have room
  Slab** link = nullptr;
  alignas(kAlignment) std::array<std::uint64_t, kHugePage / kAlignment / 64> is_returned{};
};

/// Blocks shared by all threads. It keeps at most 1.5 times the peak in use, plus a fixed allowance.
class SharedPool {
 public:
  /// Of a small class, it puts up to `more` others into the list.
  void* take(size_t size_class, FreeList& list, size_t more) {
    const std::lock_guard lock(mutex_);
    if (size_class >= kSlabClasses) return take_whole(size_class);
    if (with_room_[size_class] == nullptr) {
      void* const page = take_whole(class_of(kHugePage));
      if (page == nullptr) return nullptr;
      if (slab_counts_[size_class]++ > 0)
        platform::prefer_huge_pages(page, kHugePage);  // most programs touch little of the first
      (new (page) Slab)->join(with_room_[size_class]);
    }
    Slab& slab = *with_room_[size_class];
    const size_t size = size_of(size_class);
    std::array<void*, kBatch + 1> blocks{};
    size_t count = 0;
    while (count <= more && !slab.is_full(size)) blocks[count++] = slab.take(size);
    if (slab.is_full(size)) slab.leave();
    // A tape that is being recorded will want the next batch too.
    for (size_t at = 0; at < count * size && more > 0; at += kAlignment)
      __builtin_prefetch(static_cast<std::byte*>(blocks[count - 1]) + at, 1, 2);
    while (--count > 0) list.push(blocks[count]);
    return blocks[0];
  }

  /// Takes the first blocks of the list back.
  void give(size_t size_class, FreeList& list, size_t count) {
    const std::lock_guard lock(mutex_);
    for (; count > 0; --count) {
      void* const block = list.pop();
      size_class < kSlabClasses ? give_to_slab(block, size_class) : give_whole(block, size_class);
    }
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
  void* take_whole(size_t size_class) {
    const size_t size = size_of(size_class);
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

  void give_whole(void* block, size_t size_class) {
    lists_[size_class].push(block);
    in_use_ -= size_of(size_class);
    idle_ += size_of(size_class);
  }

  void give_to_slab(void* block, size_t size_class) {
    Slab& slab = Slab::of(block);
    if (slab.is_full(size_of(size_class))) slab.join(with_room_[size_class]);
    slab.give(block);
    if (slab.in_use > 0) return;
    slab.leave();
    --slab_counts_[size_class];
    give_whole(&slab, class_of(kHugePage));
  }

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
  std::array<Slab*, kSlabClasses> with_room_{};
  std::array<size_t, kSlabClasses> slab_counts_{};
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
  for (size_t c = 0; c < ThreadCache::kClasses; ++c) shared().give(c, cache.lists[c], cache.lists[c].count);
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
  for (size_t c = 0; kRecycle && c < ThreadCache::kClasses; ++c) {
    // Of the larger classes a kernel's share takes a block or two.
    const size_t bytes = c < kSlabClasses ? kThreadBytesPerSlabClass : kThreadBytesPerClass;
    cache.limits[c] = size_of(c) <= kMiB / 32 ? bytes / size_of(c) : size_of(c) <= kMiB / 4 ? 2 : 1;
  }
}

void* allocate_shared(size_t bytes) {
  open_thread_cache();
  for (int attempt = 0; attempt < 2 && bytes <= kLargestBlock; ++attempt) {
    if (attempt > 0) empty_cache();
    const size_t small = std::min(class_of(bytes), kSlabClasses);
    void* const block = kRecycle
                            ? shared().take(class_of(bytes), cache.lists[small], std::min(kBatch, cache.limits[small]))
                            : allocate_from_system(std::max<size_t>(bytes, 1));
    if (block != nullptr) return block;
  }
  fail("out of memory: cannot allocate {} bytes", bytes);
}

void release_shared(void* block, size_t bytes) noexcept {
  if (!kRecycle) return std::free(block);
  FreeList alone;
  FreeList& list = class_of(bytes) < kSlabClasses ? cache.lists[class_of(bytes)] : alone;
  list.push(block);
  shared().give(class_of(bytes), list, std::min(list.count, kBatch));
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
