#pragma once

// Runs a list of element-wise kernels on one block after another, so that what they pass on stays in the nearest cache.

#include <backtape/autograd/cpu/strided.h>

#include <array>
#include <bitset>
#include <variant>
#include <vector>

namespace backtape::kernels {

inline constexpr std::size_t kMaxFusedArrays = 40;

/// Operands are numbered: first the arrays, then the temporaries. Array 0 has no elements, and gives the order of the
/// loops. Inputs follow, then outputs, then sums, which have a stride of 0 along the axes that they add up.
struct FusedKernel {
  struct Call {
    Map function;
    std::uint32_t result;
    std::array<std::uint32_t, 3> operands;
  };
  struct Chain {
    DType type;
    std::vector<Link> links;
  };
  struct AddToSum {
    std::uint32_t sum, terms;
  };

  std::vector<std::variant<Call, Chain, AddToSum>> steps;
  std::bitset<kMaxFusedArrays> is_read_in_full;  // by a step that is no chain, and so takes no single number
  std::size_t first_output = 0;
  std::size_t first_sum = 0;
  std::size_t operand_count = 0;
  int64_t cycles_per_8 = 0;
  int64_t widest_element = 0;  // in bytes
};

/// The sums' arrays are gapless. The order of their additions depends on the shape and the layouts alone.
void run_fused(const FusedKernel& kernel, const Shape& shape, std::span<const Array> arrays);

}  // namespace backtape::kernels
