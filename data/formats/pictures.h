#pragma once

// PNG and JPEG files.

#include <backtape/autograd/tensor.h>
#include <backtape/data/path.h>

namespace backtape::data {

/// Larger pictures are refused before they are decoded.
inline constexpr int64_t kMaxPicturePixels = 250'000'000;

/// uint8 [height, width, 4]: red, green, blue and opacity, turned as the EXIF tag says.
Tensor read_picture(const Path& path);
Tensor parse_picture(std::string_view bytes);

/// From uint8 [height, width], or [height, width, 3 or 4].
std::string png_bytes(const Tensor& picture);
void write_png(const Path& path, const Tensor& picture);

/// float32 of the given height and width, in which each pixel is the mean of the area that it covers.
/// The picture is [height, width] or [height, width, channels].
Tensor resized(const Tensor& picture, int64_t height, int64_t width);

/// What `read_picture` gave, as uint8 shades of grey of the given size. A transparent background becomes
/// white behind a dark picture, and black behind a light one.
Tensor as_grey(const Tensor& picture, int64_t height, int64_t width);
/// The same in colour, as [3, height, width].
Tensor as_colour(const Tensor& picture, int64_t height, int64_t width);

}  // namespace backtape::data
