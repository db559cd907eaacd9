#pragma once

// The pool of memory.h. Its quick paths are inline.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace backtape::pool {

inline constexpr std::size_t kAlignment = 64;

/// A stack of idle blocks, linked through their first words.
struct FreeList {
  void* top = nullptr;
  std::size_t count = 0;

  void push(void* block) {
    *static_cast<void**>(block) = top;
    top = block;
    ++count;
  }
  void* pop() {
    void* block = top;
    top = *static_cast<void**>(block);
    --count;
    return block;
  }
};

/// Size classes: multiples of 64 bytes up to 512, then four to each doubling.
constexpr std::size_t class_of(std::size_t bytes) {
  if (bytes <= 512) return bytes == 0 ? 0 : (bytes - 1) / 64;
  const auto shift = static_cast<std::size_t>(std::bit_width(bytes - 1)) - 3;
  return 4 * (shift - 6) + ((bytes - 1) >> shift);
}

/// The blocks that one thread recycles without a lock.
struct ThreadCache {
  static constexpr std::size_t kClasses = class_of(std::size_t{1} << 20) + 1;
  FreeList lists[kClasses];
  std::size_t limits[kClasses] = {};  // zero before the thread's first use and after its end
  std::int64_t allocated = 0;
  std::byte* scratch = nullptr;  // the stack of kernels::Scratch
  std::size_t scratch_used = 0;
};
extern constinit thread_local ThreadCache cache;

/// Lets this thread keep blocks, and its scratch stack, for as long as it lives.
void open_thread_cache() noexcept;

void* allocate_shared(std::size_t bytes);
void release_shared(void* block, std::size_t bytes) noexcept;

inline void* allocate(std::size_t bytes) {
  const std::size_t size_class = class_of(bytes);
  const bool cached = size_class < ThreadCache::kClasses && cache.lists[size_class].top != nullptr;
  void* block = cached ? cache.lists[size_class].pop() : allocate_shared(bytes);
  cache.allocated += static_cast<std::int64_t>(bytes);
  return block;
}

/// Any thread may release a block; `bytes` is what was asked for.
inline void release(void* block, std::size_t bytes) noexcept {
  cache.allocated -= static_cast<std::int64_t>(bytes);
  const std::size_t size_class = class_of(bytes);
  const bool has_room = size_class < ThreadCache::kClasses && cache.lists[size_class].count < cache.limits[size_class];
  has_room ? cache.lists[size_class].push(block) : release_shared(block, bytes);
}

/// For a walk from newer small blocks to older ones: fetches the block of this size that lies some way ahead.
inline void prefetch_before(const void* block, std::size_t bytes) {
  constexpr std::uintptr_t kBlocksAhead = 12;
  const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(block) - kBlocksAhead * bytes;
  for (std::size_t at = 0; at < bytes; at += kAlignment) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside the slab
    __builtin_prefetch(reinterpret_cast<const void*>(first + at), 1);
  }
}

template <class T>
void destroy(T* object, std::size_t bytes = sizeof(T)) {
  object->~T();
  release(object, bytes);
}

template <class T>
struct Allocator {
  using value_type = T;
  Allocator() = default;
  template <class U>
  Allocator(const Allocator<U>& /*other*/) {}
  T* allocate(std::size_t count) { return static_cast<T*>(pool::allocate(count * sizeof(T))); }
  void deallocate(T* block, std::size_t count) { release(static_cast<void*>(block), count * sizeof(T)); }
  friend bool operator==(Allocator /*a*/, Allocator /*b*/) { return true; }
};

template <class T>
using Vector = std::vector<T, Allocator<T>>;

}  // namespace backtape::pool
