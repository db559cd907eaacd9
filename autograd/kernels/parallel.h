#pragma once

#include <cstdint>

namespace backtape {

/// Sets how many threads an op may use. Results do not depend on it.
void set_num_threads(int count);

/// By default BACKTAPE_NUM_THREADS, or else the cores that affinity and container quota allow.
int get_num_threads();

namespace kernels {

/// Sets the default thread count, for one of several processes on the same cores.
void share_cores_among(int processes);

/// How many shares of ops this thread has offered to workers.
std::int64_t shares_offered();

/// Work, in rough processor cycles, below which a share is not worth handing to another core.
inline constexpr std::int64_t kCyclesPerShare = 6000;

using RangeFunction = void (*)(const void* closure, std::int64_t begin, std::int64_t end);
void run_in_shares(std::int64_t count, std::int64_t most_shares, RangeFunction function, const void* closure);

/// Calls `body(begin, end)` on ranges that cover [0, count), on several threads if `cycles`, the rough
/// cost of it all, repays that. The ranges vary with the thread count, so no result may depend on them.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t cycles, const Body& body) {
  if (count <= 0) return;
  if (count == 1 || cycles < 2 * kCyclesPerShare) return body(std::int64_t{0}, count);
  const RangeFunction function = [](const void* closure, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Body*>(closure))(begin, end);
  };
  run_in_shares(count, cycles / kCyclesPerShare, function, &body);
}

}  // namespace kernels
}  // namespace backtape
