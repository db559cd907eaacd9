#pragma once

#include <backtape/autograd/ops/random.h>
#include <backtape/data/dataset.h>

namespace backtape::data {

/// The size of the spiral.
struct SpiralOptions {
  int64_t arms = 7;
  int64_t classes = 7;   ///< Arm i is of class i mod this.
  int64_t points = 120;  ///< On each arm.
};

/// Interleaved spiral arms in the unit disc: points of [arms × points, 2], and their classes.
Batch spiral(SpiralOptions options = {}, Generator& generator = default_generator());

}  // namespace backtape::data
