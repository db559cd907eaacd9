#pragma once

#include <backtape/data/files.h>

namespace backtape::data {

/// Unpacks gzip data.
Tensor gunzip(std::string_view packed);

inline constexpr int64_t kLargestRatio = 100;

/// The most that `packed` bytes of gzip or zip may unpack to. Anything more is taken for a bomb.
int64_t unpacked_limit(int64_t packed);
void require_no_bomb(int64_t packed, std::uint64_t unpacked);

}  // namespace backtape::data
