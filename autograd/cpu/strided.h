#pragma once

// Runs contiguous kernels over arrays of any layout, on several threads.

#include <backtape/autograd/cpu/table.h>
#include <backtape/autograd/parallel.h>
#include <backtape/autograd/shape.h>

#include <algorithm>
#include <span>

namespace backtape::kernels {

struct Array {
  std::byte* data = nullptr;
  Shape strides;
  DType type = kFloat32;
};

/// An element-wise kernel with its parameter and its rough cost.
struct Map {
  MapKernel kernel = nullptr;  // null copies the one input
  double parameter = 0;
  int64_t cycles_per_8 = 2;  // for eight elements
};

inline constexpr int kMaxArrays = 4;

/// Adjacent elements.
struct Contiguous {
  std::byte* data;
  DType type;
};

/// Computes `count` elements of runs[0] from the others. Inlined, a small call is little more than the kernel's.
[[gnu::always_inline]] inline void map_contiguous(const Map& function, int64_t count,
                                                  std::span<const Contiguous> runs) {
  const auto compute = [&](int64_t begin, int64_t end) __attribute__((always_inline)) {
    void* starts[kMaxArrays];
    for (size_t i = 0; i < runs.size(); ++i) starts[i] = runs[i].data + begin * element_size(runs[i].type);
    function.kernel(end - begin, starts[0], &starts[1], function.parameter);
  };
  if (count * function.cycles_per_8 < 16 * detail::kCyclesPerShare) return compute(0, count);
  constexpr int64_t kStep = 64;  // so that threads share no cache line
  parallel_for(detail::ceil_div(count, kStep), count * function.cycles_per_8 / 8,
               [&](int64_t begin, int64_t end) { compute(begin * kStep, std::min(end * kStep, count)); });
}

/// Computes arrays[0] from the others, all of the given shape.
void map(const Map& function, const Shape& shape, std::span<const Array> arrays);

/// Reduces contiguous [outer, length, inner] to [outer, inner], in an order that the shape alone decides.
void reduce(Reduction reduction, DType type, int64_t outer, int64_t length, int64_t inner, const std::byte* in,
            std::byte* out);

}  // namespace backtape::kernels
