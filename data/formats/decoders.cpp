#include <backtape/autograd/ops.h>
#include <backtape/data/formats/decoders.h>
#include <backtape/data/formats/pictures.h>

#include <jerror.h>
#include <jpeglib.h>
#include <png.h>

#include <csetjmp>
#include <cstdio>  // for jpeglib.h
#include <cstring>
#include <memory>

namespace backtape::data {
namespace {

constexpr std::string_view kExif("Exif\0\0", 6);
constexpr int kMostScans = 500;

/// Both libraries leave by longjmp, so the code that calls them must hold nothing with a destructor.
class Escape {
 public:
  explicit Escape(const char* format) : format_(format) {}

  void attempt(const auto& calls) {
    if (setjmp(back_) != 0) fail("it is a damaged {} file: {}", format_, reason_);
    calls();
  }
  [[noreturn]] void leave(const char* reason) {
    std::snprintf(reason_, sizeof reason_, "%s", reason);
    std::longjmp(back_, 1);
  }

 private:
  const char* format_;
  std::jmp_buf back_{};
  char reason_[JMSG_LENGTH_MAX] = {};
};

/// A header can claim a size that the file is far too short for.
Tensor allocate_picture(int64_t height, int64_t width, size_t most_pixels) {
  require_readable_size(height, width);
  require(std::cmp_less_equal(height * width, most_pixels), "it is damaged: far too short for {} × {} pixels", width,
          height);
  return empty({height, width, 4}, kUInt8);
}

struct PngReader {
  explicit PngReader(std::string_view bytes) : unread(bytes), allowance(bytes.size()) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

  static void on_error(png_structp png, const char* reason) {
    static_cast<Escape*>(png_get_error_ptr(png))->leave(reason);
  }
  static void on_read(png_structp png, png_bytep to, size_t size) {
    auto& self = *static_cast<PngReader*>(png_get_io_ptr(png));
    if (size > self.unread.size()) png_error(png, "it is cut short");
    if (size > self.allowance) png_error(png, "it holds too much data for its size");
    std::memcpy(to, self.unread.data(), size);
    self.unread.remove_prefix(size);
    self.allowance -= size;
  }

  std::string_view unread;
  size_t allowance;
  Escape escape{"PNG"};
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &escape, on_error, [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
};

[[noreturn]] void on_jpeg_error(j_common_ptr jpeg) {
  char reason[JMSG_LENGTH_MAX];
  jpeg->err->format_message(jpeg, reason);
  static_cast<Escape*>(jpeg->client_data)->leave(reason);
}

/// Warnings pass, but for data that ends before the picture does.
void on_jpeg_message(j_common_ptr jpeg, int /*level*/) {
  const auto& decoder = *reinterpret_cast<j_decompress_ptr>(jpeg);
  const bool is_at_the_end = decoder.input_iMCU_row + 1 >= decoder.total_iMCU_rows;
  if (jpeg->err->msg_code == JWRN_JPEG_EOF || (jpeg->err->msg_code == JWRN_HIT_MARKER && !is_at_the_end))
    on_jpeg_error(jpeg);
}

void on_jpeg_progress(j_common_ptr jpeg) {
  if (reinterpret_cast<j_decompress_ptr>(jpeg)->input_scan_number > kMostScans)
    static_cast<Escape*>(jpeg->client_data)->leave("it has too many scans");
}

}  // namespace

void require_readable_size(int64_t height, int64_t width) {
  require(height * width <= kMaxPicturePixels, "it is {} × {} pixels, and the limit is {} million", width, height,
          kMaxPicturePixels / 1'000'000);
}

Decoded decode_png(std::string_view bytes) {
  PngReader reader(bytes);
  png_struct* const png = reader.png;
  if (reader.info == nullptr) throw std::bad_alloc();
  int passes = 0;
  reader.escape.attempt([&] {
    png_set_read_fn(png, &reader, PngReader::on_read);
    // Text can be a bomb, and gamma would change the stored pixels.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_read_info(png, reader.info);
    png_set_expand(png);
    png_set_scale_16(png);
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, 255, PNG_FILLER_AFTER);
    passes = png_set_interlace_handling(png);
    png_read_update_info(png, reader.info);
  });
  const Tensor pixels = allocate_picture(png_get_image_height(png, reader.info), png_get_image_width(png, reader.info),
                                         8300 * bytes.size());
  const int64_t height = pixels.size(0);
  const int64_t row_bytes = 4 * pixels.size(1);
  auto* const first = pixels.mutable_data_ptr<png_byte>();
  reader.escape.attempt([&] {
    for (int64_t row = 0; row < passes * height; ++row) {
      reader.allowance = 4 * row_bytes + (128 << 10);  // libpng would unpack any excess after the last row
      png_read_row(png, first + row % height * row_bytes, nullptr);
    }
  });
  const size_t chunk = std::min(bytes.find("eXIfMM"), bytes.find("eXIfII"));
  return {pixels, chunk == std::string_view::npos ? "" : std::string(kExif).append(bytes.substr(chunk + 4, 65000))};
}

Decoded decode_jpeg(std::string_view bytes) {
  Escape escape("JPEG");
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{};
  jpeg_decompress_struct jpeg{};
  jpeg.err = jpeg_std_error(&errors);
  jpeg.client_data = &escape;
  errors.error_exit = on_jpeg_error;
  errors.emit_message = on_jpeg_message;
  progress.progress_monitor = on_jpeg_progress;
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> closer(&jpeg, jpeg_destroy_decompress);
  escape.attempt([&] {
    jpeg_create_decompress(&jpeg);
    jpeg.progress = &progress;
    jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&jpeg, TRUE);
  });
  Decoded decoded{allocate_picture(jpeg.image_height, jpeg.image_width, (1 << 24) + 1024 * bytes.size()), ""};
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr && decoded.exif.empty();
       marker = marker->next) {
    const std::string_view block(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (block.starts_with(kExif)) decoded.exif = block;
  }
  const bool is_print = jpeg.num_components == 4;
  jpeg.out_color_space = is_print ? JCS_CMYK : JCS_EXT_RGBA;
  auto* const first = decoded.pixels.mutable_data_ptr<JSAMPLE>();
  escape.attempt([&] {
    for (jpeg_start_decompress(&jpeg); jpeg.output_scanline < jpeg.output_height;) {
      JSAMPROW row = first + size_t{4} * jpeg.output_width * jpeg.output_scanline;
      jpeg_read_scanlines(&jpeg, &row, 1);
    }
  });
  if (!is_print) return decoded;
  for (const Tensor& row : unbind(decoded.pixels))
    row.copy_(row.to(kFloat32) * row[{Slice(), Slice(3)}] / 255);  // inks are stored inverted
  decoded.pixels[{Ellipsis, 3}] = 255;
  return decoded;
}

}  // namespace backtape::data
