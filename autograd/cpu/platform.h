#pragma once

// The only calls that depend on the operating system or the processor.

#include <cstddef>
#include <cstdint>
#include <string>

namespace backtape::platform {

/// The cores that control groups of either version allow, or infinity, from their folder and the process's list of
/// them.
double cores_by_quota(const std::string& groups, const std::string& memberships);

/// Cores that this process may use, by its affinity and its container's quota.
int usable_cores();

/// The lowest core that this process may use. Processes that are bound alike have the same.
int first_core();

/// Cores that the process which started this one may use.
int parents_cores();
/// Lets this thread, and those that it starts, use them.
void take_parents_cores();

/// Whether an MPI launcher started this process.
bool is_mpi_rank();

/// Calls `cleanup` when this thread ends, after its thread-local objects are gone; never for the main thread, on which
/// static objects and exit handlers may still run ops. There is one cleanup for all threads.
void at_thread_exit(void (*cleanup)());

/// Runs `before` in the forking thread, then one of the others in each process.
void around_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

/// Hands the C library's free memory back to the system.
void trim_heap();

/// How this thread rounds, and whether it flushes subnormal numbers to zero.
std::uint64_t float_mode();
void set_float_mode(std::uint64_t mode);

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
