#include <backtape/autograd/ops.h>
#include <backtape/autograd/parallel.h>
#include <backtape/data/formats/folders.h>
#include <backtape/data/formats/picture_folders.h>
#include <backtape/data/formats/pictures.h>
#include <backtape/data/formats/text.h>

#include <algorithm>
#include <atomic>

namespace backtape::data {
namespace {

namespace fs = std::filesystem;

struct PictureFile {
  fs::path path;
  int64_t label;
};

bool has_colour(const Tensor& picture) {
  const Tensor dense = picture.contiguous();
  const auto bytes = dense.span<std::uint8_t>();
  for (size_t i = 0; i < bytes.size(); i += 4) {
    if ((bytes[i] != bytes[i + 1] || bytes[i] != bytes[i + 2]) && bytes[i + 3] != 0) return true;
  }
  return false;
}

/// Nothing, if it is asked to stop at colour and finds some.
Tensor decode_all(const std::vector<PictureFile>& files, const Schema& schema, bool stops_at_colour,
                  const ReadOptions& options) {
  Tensor pictures = empty(Shape(schema.shape).inserted(0, std::ssize(files)), kUInt8);
  std::atomic<bool> stopped = false;
  const int64_t round = int64_t{64} * get_num_threads();
  for (int64_t first = 0; first < std::ssize(files) && !stopped; first += round) {
    const int64_t count = std::min(round, std::ssize(files) - first);
    parallel_for(count, count * 50'000, [&](int64_t begin, int64_t end) {
      for (int64_t i = first + begin; i < first + end && !stopped; ++i) {
        const Tensor picture = read_picture(files[i].path);
        if (stops_at_colour && has_colour(picture)) stopped = true;
        pictures[i] = as_example(picture, schema);
      }
    });
    if (options.on_progress) options.on_progress(first + count, std::ssize(files));
  }
  return stopped ? Tensor() : pictures;
}

Examples decide_and_decode(const std::vector<PictureFile>& files, const ReadOptions& options) {
  Shape size = options.picture_size;
  require(size.empty() || size.size() == 2, "the picture size {} is not a height and a width", size);
  if (size.empty()) {
    size = read_picture(files[0].path).shape().part(0, 2);
    if (size.numel() > int64_t{128} * 128) size = {64, 64};
  }
  Schema schema{.shape = {size.begin(), size.end()}};
  Tensor pictures = decode_all(files, schema, options.form != Form::GreyPictures, options);
  if (!pictures.defined()) {
    schema.shape.insert(schema.shape.begin(), 3);
    pictures = decode_all(files, schema, false, options);
  }
  Examples examples = as_examples(pictures, {.form = Form::Pictures});
  examples.schema.has_dim_files = examples.schema.white != 255;
  return examples;
}

}  // namespace

Tensor as_example(const Tensor& picture, const Schema& schema) {
  const Shape shape(schema.shape);
  const Tensor pixels = (shape.size() == 2 ? as_grey : as_colour)(picture, shape[-2], shape[-1]);
  return schema.has_dim_files ? clamp(pixels.to(kFloat32) * (255 / schema.white) + 0.5, 0, 255).to(kUInt8) : pixels;
}

Examples read_class_folders(const Path& root, const ReadOptions& options) {
  require(options.schema ? options.schema->shape.size() > 1 : options.form != Form::Features,
          "{}: it holds pictures, and rows of features are wanted", root.c_str());
  std::vector<PictureFile> files;
  std::vector<std::string> classes;
  std::vector<std::string> skipped;
  for (const fs::path& folder : visible_entries(root.c_str())) {
    if (!fs::is_directory(folder)) {
      require(!has_picture_name(folder), "{}: this picture is in no class's folder", folder.string());
      continue;
    }
    for (const fs::path& file : visible_entries(folder)) {
      if (has_note_name(file)) {
        skipped.push_back(file);
      } else {
        files.push_back({file, std::ssize(classes)});
      }
    }
    classes.push_back(tidied(folder.filename().string()));
  }
  require(!files.empty(), "{}: it holds no pictures", root.c_str());
  // Numbered files come in the order of their numbers, whatever their classes.
  std::ranges::stable_sort(files, is_named_before, &PictureFile::path);
  Examples examples =
      options.schema ? Examples{.inputs = decode_all(files, *options.schema, false, options), .schema = *options.schema}
                     : decide_and_decode(files, options);
  std::vector<int64_t> labels(files.size());
  std::ranges::transform(files, labels.begin(), &PictureFile::label);
  examples.labels = renumbered({tensor(labels), classes}, sorted_classes(classes));
  if (!skipped.empty())
    examples.notes.push_back(fmt::format("notes are passed over: {} and {} more", skipped[0], skipped.size() - 1));
  return examples;
}

}  // namespace backtape::data
