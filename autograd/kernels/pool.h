#pragma once

// Recycled memory for tensors and tape entries, so that a warmed-up step never calls malloc.

#include <cstddef>
#include <cstdint>
#include <vector>

namespace backtape {

/// Returns the pool's idle memory to the system.
void empty_cache();

/// Bytes that the calling thread has taken from the pool and not given back.
std::int64_t memory_allocated();

/// Bytes that lie idle in the shared pool.
std::int64_t memory_cached();

namespace pool {

inline constexpr std::size_t kAlignment = 64;

void* allocate(std::size_t bytes);
/// Any thread may release a block; `bytes` is what was asked for.
void release(void* block, std::size_t bytes) noexcept;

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

}  // namespace pool
}  // namespace backtape
