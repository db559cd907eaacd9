#pragma once

// The only calls that depend on the operating system or the processor.

#include <cstddef>

namespace backtape::platform {

/// Cores that this process may use, by its affinity and its container's quota.
int usable_cores();

/// The lowest core that this process may use. Processes that are bound alike have the same.
int first_core();

/// Whether mpirun or its like started this process.
bool is_mpi_rank();

/// Asks for huge pages behind a large block, which makes it faster to fill and to read at random.
void prefer_huge_pages(void* block, std::size_t bytes);

/// Tells the processor that this thread is spinning.
inline void spin_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace backtape::platform
