#include <backtape/autograd/cpu/features.h>
#include <backtape/autograd/cpu/platform.h>
#include <backtape/autograd/cpu/table.h>
#include <backtape/autograd/error.h>
#include <backtape/autograd/parallel.h>

namespace backtape::kernels {

// The build defines BACKTAPE_KERNEL_SETS as BACKTAPE_SET(name) for each set of kernels, the fastest first.
#define BACKTAPE_SET(name)          \
  namespace name {                  \
  extern const bool kUsesFeature[]; \
  void fill(Table& table);          \
  }
BACKTAPE_KERNEL_SETS
#undef BACKTAPE_SET

namespace {

/// The first feature that a set uses and this processor lacks, or null.
const char* missing_feature([[maybe_unused]] const bool* used) {
#define BACKTAPE_CHECK(macro, name) \
  if (*used++ && !__builtin_cpu_supports(name)) return name;
  BACKTAPE_FEATURES(BACKTAPE_CHECK)
  return nullptr;
}

// If another thread was choosing the table during a fork, the child would wait for it for ever.
[[gnu::constructor]] void choose_before_fork() {
  const auto choose = [] {
    try {
      table();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first op reports it
    }
  };
  platform::around_fork(choose, nullptr, nullptr);
}

}  // namespace

Table choose_table() {
#ifdef __x86_64__
  __builtin_cpu_init();  // a static tensor may get here before the runtime has
#endif
  Table table;
  const char* missing = nullptr;
#define BACKTAPE_SET(name)                       \
  missing = missing_feature(name::kUsesFeature); \
  if (missing == nullptr) return name::fill(table), table;
  BACKTAPE_KERNEL_SETS
  fail(
      "backtape was built for processors with {}, and this one lacks it; build it on this machine, or with "
      "-DBACKTAPE_PORTABLE=ON",
      missing);
}

}  // namespace backtape::kernels

const char* backtape::cpu_capability() { return kernels::table().instruction_set; }
