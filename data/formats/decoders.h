#pragma once

// libpng and libjpeg, behind `parse_picture`.

#include <backtape/autograd/tensor.h>

#include <string>

namespace backtape::data {

struct Decoded {
  Tensor pixels;     // uint8 [height, width, 4], as stored
  std::string exif;  // the block that starts with "Exif", if there is one
};

Decoded decode_png(std::string_view bytes);
Decoded decode_jpeg(std::string_view bytes);

void require_readable_size(int64_t height, int64_t width);

}  // namespace backtape::data
