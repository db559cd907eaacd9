#pragma once

#include <backtape/autograd/parallel.h>

namespace backtape::kernels {

/// Sets the default thread count, for one of several processes on the same cores.
void share_cores_among(int processes);

/// How many shares of ops this thread has offered to workers.
std::int64_t shares_offered();

}  // namespace backtape::kernels
