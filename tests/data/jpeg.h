#pragma once

#include <turbojpeg.h>

#include "tests/support/support.h"

namespace backtape {

/// With an EXIF tag for its orientation.
inline std::string jpeg_bytes(const Tensor& rgb, char orientation) {
  const std::unique_ptr<void, int (*)(tjhandle)> encoder(tjInitCompress(), tjDestroy);
  unsigned char* bytes = nullptr;
  unsigned long size = 0;
  tjCompress2(encoder.get(), rgb.to_vector<std::uint8_t>().data(), static_cast<int>(rgb.size(1)), 0,
              static_cast<int>(rgb.size(0)), TJPF_RGB, &bytes, &size, TJSAMP_420, 85, 0);
  std::string jpeg(bytes, bytes + size);
  tjFree(bytes);
  return jpeg.insert(2, {-1, -31, 0, 34, 'E', 'x', 'i', 'f', 0, 0, 'M', 'M',         0, 42, 0, 0, 0, 8,
                         0,  1,   1, 18, 0,   3,   0,   0,   0, 1, 0,   orientation, 0, 0,  0, 0, 0, 0});
}

}  // namespace backtape
