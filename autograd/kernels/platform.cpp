#include <backtape/autograd/kernels/platform.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#ifdef __linux__
#include <sched.h>
#include <sys/mman.h>
#endif

namespace backtape::platform {

#ifdef __linux__

namespace {

/// Cores allowed by one control group's quota (version 2, then version 1), or infinity.
double quota_of(const std::filesystem::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::ceil(quota / period) : HUGE_VAL;
}

double smallest_quota() {
  std::filesystem::path group = "/sys/fs/cgroup";
  double cores = quota_of(group);
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const auto& part : std::filesystem::path(line.substr(4))) cores = std::min(cores, quota_of(group /= part));
  }
  return cores;
}

}  // namespace

int usable_cores() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const double cores = known ? CPU_COUNT(&allowed) : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(1, static_cast<int>(std::min(cores, smallest_quota())));
}

int first_core() {
  cpu_set_t allowed;
  int core = 0;
  while (sched_getaffinity(0, sizeof allowed, &allowed) == 0 && !CPU_ISSET(core, &allowed)) ++core;
  return core;
}

void prefer_huge_pages(void* block, std::size_t bytes) { madvise(block, bytes, MADV_HUGEPAGE); }

#else

int usable_cores() { return std::max(1, static_cast<int>(std::thread::hardware_concurrency())); }
int first_core() { return 0; }
void prefer_huge_pages(void*, std::size_t) {}

#endif

bool is_mpi_rank() { return std::getenv("PMIX_RANK") != nullptr || std::getenv("PMI_RANK") != nullptr; }

}  // namespace backtape::platform
