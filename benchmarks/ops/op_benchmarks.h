#pragma once

// A benchmark for each row of the op table, forward and backward apart.

#include "tests/table/table.h"

namespace ops {

struct Choice {
  std::vector<std::string> names{};  // all ops if empty
  /// About 10, 10⁴ and 10⁷ elements.
  std::vector<backtape::table::Sizes> sizes = {{3, 4, 3}, {100, 100, 100}, {3200, 3200, 320}};
  backtape::DType type = backtape::kFloat32;
  std::vector<std::string> layouts = {"contiguous", "transposed"};
  bool with_eigen = false;
};

/// Registers "op/NAME/RxCxK/LAYOUT/forward" and ".../backward".
void register_all(const Choice& choice);

}  // namespace ops
