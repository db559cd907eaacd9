#pragma once

// What the ops are held against: plain Eigen and the processor's peak, both compiled for this machine.

#include <cstdint>
#include <functional>
#include <string>

namespace ops {

/// The forward pass of an op on one thread, with its inputs made; or nothing, if Eigen has no plain form of it.
std::function<void()> with_eigen(const std::string& op, std::int64_t r, std::int64_t c, std::int64_t k,
                                 bool is_float64);

/// Runs independent multiply-adds in registers, and returns how many float32 operations that was.
double burn_arithmetic();

}  // namespace ops
