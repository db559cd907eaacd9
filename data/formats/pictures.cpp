#include <backtape/autograd/ops.h>
#include <backtape/data/files.h>
#include <backtape/data/formats/decoders.h>
#include <backtape/data/formats/pictures.h>

#include <libexif/exif-data.h>
#include <png.h>

namespace backtape::data {
namespace {

/// Turns a picture as the orientation tag in an EXIF block says.
Tensor upright(const Tensor& picture, std::string_view tagged) {
  if (tagged.empty()) return picture;
  const std::unique_ptr<ExifData, void (*)(ExifData*)> exif(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(tagged.data()),
                              static_cast<unsigned>(tagged.size())),
      exif_data_unref);
  const ExifEntry* entry = exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  const int tag =
      entry != nullptr && entry->size >= 2 ? exif_get_short(entry->data, exif_data_get_byte_order(exif.get())) : 1;
  if (tag < 2 || tag > 8) return picture;
  const Tensor turned = tag >= 5 ? picture.transpose(0, 1) : picture;
  const Shape mirrored[] = {{}, {1}, {0, 1}, {0}};
  return tag == 5 ? turned : flip(turned, mirrored[(tag - 1) % 4]);
}

/// [to, from]: the share of each old pixel in each new one.
Tensor area_weights(int64_t to, int64_t from) {
  const double step = static_cast<double>(from) / static_cast<double>(to);
  const Tensor starts = arange(to, kFloat64).unsqueeze(1) * step;
  const Tensor pixels = arange(from, kFloat64);
  return (relu(minimum(starts + step, pixels + 1) - maximum(starts, pixels)) / step).to(kFloat32);
}

/// Resizes the first axis, one new row at a time, so that a large picture is never converted whole.
Tensor resize_rows(const Tensor& picture, int64_t height) {
  const int64_t from = picture.size(0);
  if (picture.numel() <= 1 << 18 && from <= 1024)
    return matmul(area_weights(height, from), picture.to(kFloat32).flatten(1)).reshape(picture.shape().with(0, height));
  std::vector<Tensor> rows;
  for (int64_t row = 0; row < height; ++row) {
    const int64_t first = row * from / height;
    const int64_t end = ((row + 1) * from + height - 1) / height;
    const Tensor starts = arange(first, end) * height;
    const Tensor shares = (clamp(starts + height, {}, (row + 1) * from) - clamp(starts, row * from)) / from;
    rows.push_back(matmul(shares, picture[Slice(first, end)].to(kFloat32).flatten(1)));
  }
  return stack(rows).reshape(picture.shape().with(0, height));
}

/// Lays the shades, or by default the colours in grey, over the background that shows them best.
Tensor opaque(const Tensor& shades, const Tensor& colours) {
  const Tensor grey = matmul(colours, tensor({0.299, 0.587, 0.114, 0.0}));
  const Tensor opacity = colours[{Ellipsis, 3}] / 255;
  const double behind = sum(grey * opacity).item() < 128 * sum(opacity).item() ? 255 : 0;
  return clamp(behind + opacity * ((shades.defined() ? shades : grey) - behind) + 0.5, 0, 255).to(kUInt8).contiguous();
}

}  // namespace

Tensor parse_picture(std::string_view bytes) {
  const bool is_jpeg = bytes.starts_with("\xFF\xD8");
  require(is_jpeg || bytes.starts_with("\x89PNG"), "it is not a PNG or JPEG picture");
  const auto [pixels, exif] = is_jpeg ? decode_jpeg(bytes) : decode_png(bytes);
  return upright(pixels, exif);
}

Tensor read_picture(const Path& path) {
  const Tensor bytes = read_bytes(path);
  return naming(path, [&] { return parse_picture(bytes_of(bytes)); });
}

std::string png_bytes(const Tensor& picture) {
  require(picture.dtype() == kUInt8 &&
              (picture.dim() == 2 || (picture.dim() == 3 && (picture.size(2) == 3 || picture.size(2) == 4))),
          "a picture is uint8 [height, width] or [height, width, 3 or 4], not {} {}", picture.dtype(), picture.shape());
  require_readable_size(picture.size(0), picture.size(1));
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.height = picture.size(0);
  image.width = picture.size(1);
  image.format = picture.dim() == 2 ? PNG_FORMAT_GRAY : picture.size(2) == 3 ? PNG_FORMAT_RGB : PNG_FORMAT_RGBA;
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(size, 0);
  require(png_image_write_to_memory(&image, bytes.data(), &size, 0, picture.contiguous().data_ptr(), 0, nullptr) != 0,
          "cannot make a PNG of {}: {}", picture.shape(), image.message);
  bytes.resize(size);
  return bytes;
}

void write_png(const Path& path, const Tensor& picture) { write_file(path, {png_bytes(picture)}); }

Tensor resized(const Tensor& picture, int64_t height, int64_t width) {
  require(picture.dim() >= 2 && picture.numel() > 0 && height > 0 && width > 0, "cannot resize {} to {} × {}",
          picture.shape(), width, height);
  if (picture.size(0) == height && picture.size(1) == width) return picture.to(kFloat32);
  // The longer axis shrinks first, which keeps the picture in between small.
  if (picture.size(0) * width < picture.size(1) * height / 4)
    return resized(picture.transpose(0, 1), width, height)
        .transpose(0, 1);  // NOLINT(readability-suspicious-call-argument)
  return resize_rows(resize_rows(picture, height).transpose(0, 1), width).transpose(0, 1);
}

Tensor as_grey(const Tensor& picture, int64_t height, int64_t width) {
  return opaque({}, resized(picture, height, width));
}

Tensor as_colour(const Tensor& picture, int64_t height, int64_t width) {
  const Tensor colours = resized(picture, height, width);
  return opaque(colours.permute({2, 0, 1})[Slice(0, 3)], colours);
}

}  // namespace backtape::data
