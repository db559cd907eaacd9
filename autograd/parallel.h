#pragma once

// The threads that ops run on.

#include <cstdint>

namespace backtape {

/// Sets how many threads an op may use. Results do not depend on it.
void set_num_threads(int count);

/// By default BACKTAPE_NUM_THREADS, or else the cores that affinity and container quota allow.
int get_num_threads();

/// How many processes mpirun, srun or their like say that they started, at the least; 0 if none says.
int launched_processes();

/// The kernels' instruction set, such as "AVX2". It throws if this processor cannot run the build.
const char* cpu_capability();

namespace detail {

/// Work, in rough processor cycles, below which a share is not worth handing to another core.
inline constexpr std::int64_t kCyclesPerShare = 6000;

/// While it lives, this thread's ops are cut into shares for so many threads, and it runs those one after another.
class SimulatedThreads {
 public:
  explicit SimulatedThreads(int threads);
  SimulatedThreads(const SimulatedThreads&) = delete;
  SimulatedThreads& operator=(const SimulatedThreads&) = delete;
  ~SimulatedThreads();

  const int count;
  double seconds_overlapped = 0;  // of all shares but each op's longest
  bool is_in_a_share = false;

 private:
  SimulatedThreads* outer_;
};

using RangeFunction = void (*)(const void* closure, std::int64_t begin, std::int64_t end);
void run_in_shares(std::int64_t count, std::int64_t most_shares, RangeFunction function, const void* closure);

}  // namespace detail

/// Calls `body(begin, end)` on ranges that cover [0, count), on several threads if `cycles`, the rough
/// cost of it all, repays that. The ranges vary with the thread count, so no result may depend on them.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t cycles, const Body& body) {
  if (count <= 0) return;
  if (count == 1 || cycles < 2 * detail::kCyclesPerShare) return body(std::int64_t{0}, count);
  const detail::RangeFunction function = [](const void* closure, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Body*>(closure))(begin, end);
  };
  detail::run_in_shares(count, cycles / detail::kCyclesPerShare, function, &body);
}

}  // namespace backtape
