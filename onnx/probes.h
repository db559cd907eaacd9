#pragma once

// A probe is a trace at one choice of sizes. What differs between probes is what follows the free axes.

#include <backtape/autograd/compiler/trace.h>

#include <map>

namespace backtape::onnx {

struct FreeAxis {
  std::string name;
  int64_t size;                                  // in the examples
  std::multimap<std::size_t, int64_t> places{};  // the inputs that have it, and where
};

struct Probe {
  const detail::Program& program() const { return traced.program; }

  std::vector<int64_t> sizes;
  std::string description;  // "batch = 3"
  detail::Traced traced;
};

/// At least three for each free axis. It throws if the function has side effects, draws random numbers, refuses other
/// sizes, or treats the smallest ones apart.
std::vector<Probe> probes_of(const detail::ListFunction& function, const Tensors& examples,
                             const std::vector<FreeAxis>& axes, Location where);

/// Throws that the function does not take the same steps in two probes. A step is null if that probe has none there.
[[noreturn]] void refuse_difference(const Probe& first, const detail::Step* in_first, const Probe& second,
                                    const detail::Step* in_second);

}  // namespace backtape::onnx
