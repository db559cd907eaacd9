#include <backtape/autograd/cpu/platform.h>
#include <backtape/autograd/parallel.h>

#include <pthread.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#ifdef __linux__
#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace backtape::platform {

double cores_by_quota(const std::string& groups, const std::string& memberships) {
  double cores = HUGE_VAL;
  const auto limit_by = [&](const std::filesystem::path& group) {
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      std::ifstream(group / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cores = std::min(cores, std::ceil(quota / period));
  };
  // A line is "id:controllers:path", with no controllers in version 2. Every group above a process limits it too.
  std::ifstream file(memberships);
  for (std::string id, controllers, path;
       std::getline(std::getline(std::getline(file, id, ':'), controllers, ':'), path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    std::filesystem::path group = std::filesystem::path(groups) / (controllers.empty() ? "" : "cpu");
    limit_by(group);
    for (const auto& part : std::filesystem::path(path).relative_path()) limit_by(group /= part);
  }
  return cores;
}

#ifdef __linux__

namespace {

int cores_of(pid_t process) {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(process, sizeof allowed, &allowed) == 0;
  const double cores = known ? CPU_COUNT(&allowed) : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(1, static_cast<int>(std::min(cores, cores_by_quota("/sys/fs/cgroup", "/proc/self/cgroup"))));
}

}  // namespace

int usable_cores() { return cores_of(0); }
int parents_cores() { return cores_of(getppid()); }

void take_parents_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(getppid(), sizeof allowed, &allowed) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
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
int parents_cores() { return usable_cores(); }
void take_parents_cores() {}
int first_core() { return 0; }
void prefer_huge_pages(void*, std::size_t) {}

#endif

bool is_mpi_rank() { return std::getenv("PMIX_RANK") != nullptr || std::getenv("PMI_RANK") != nullptr; }

void at_thread_exit(void (*cleanup)()) {
  // Unlike a thread-local's destructor, a key needs no memory, and can be set again while the thread ends.
  static pthread_key_t key;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once,
               [] { pthread_key_create(&key, [](void* function) { reinterpret_cast<void (*)()>(function)(); }); });
  pthread_setspecific(key, reinterpret_cast<void*>(cleanup));
}

void around_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

#if defined(__x86_64__)
std::uint64_t float_mode() { return __builtin_ia32_stmxcsr() & ~0x3FU; }  // without the flags of past faults
void set_float_mode(std::uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
std::uint64_t float_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
std::uint64_t float_mode() { return std::fegetround(); }
void set_float_mode(std::uint64_t mode) { std::fesetround(static_cast<int>(mode)); }
#endif

}  // namespace backtape::platform

int backtape::launched_processes() {
  const auto number = [](const char* name, int otherwise) {
    const char* const text = std::getenv(name);
    return text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : otherwise;
  };
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const int count = number(name, 0); count > 0) return count;
  }
  // Slurm sets its variables in a job's script too, which is one process.
  const int rank = std::max({number("PMIX_RANK", 0), number("PMI_RANK", 0), number("SLURM_PROCID", 0)});
  return std::max(rank > 0 ? rank + 1 : 0, platform::is_mpi_rank() ? number("SLURM_NTASKS", 0) : 0);
}
