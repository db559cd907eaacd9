#include "apps/mnist/source.h"

#include <backtape/autograd/ops.h>
#include <backtape/data/dataset.h>
#include <backtape/data/files.h>
#include <backtape/data/formats/cells.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>

#include "apps/mnist/download.h"

namespace backtape::mnist {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFashionFolder = "/usr/share/datasets/fashion-mnist";
const std::vector<std::string> kFashionClasses = {"T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
                                                  "Sandal",      "Shirt",   "Sneaker",  "Bag",   "Ankle boot"};

const std::vector<std::string> kMnistMirrors = {"https://ossci-datasets.s3.amazonaws.com/mnist/",
                                                "https://storage.googleapis.com/cvdf-datasets/mnist/"};
const std::vector<RemoteFile> kMnistFiles = {
    {"t10k-labels-idx1-ubyte.gz", "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2"},
    {"t10k-images-idx3-ubyte.gz", "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7"},
    {"train-labels-idx1-ubyte.gz", "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5"},
    {"train-images-idx3-ubyte.gz", "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db"}};

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

fs::path cache_folder() {
  if (!variable("XDG_CACHE_HOME").empty()) return fs::path(variable("XDG_CACHE_HOME")) / "backtape/mnist";
  require(!variable("HOME").empty(), "there is no cache, as HOME is not set");
  return fs::path(variable("HOME")) / ".cache/backtape/mnist";
}

fs::path cached_mnist(bool offline, app::Console& console) {
  fs::path folder = cache_folder();
  const std::string mirror = variable("MNIST_MIRROR");
  for (const RemoteFile& file : kMnistFiles) {
    if (fs::exists(folder / file.name)) continue;
    require(!offline, "{} is not there, and --offline forbids a download", (folder / file.name).string());
    console.say("Downloading {} into {}", file.name, folder.string());
    download(file, mirror.empty() ? kMnistMirrors : std::vector{mirror}, folder);
  }
  return folder;
}

std::string locate(const Source& source, app::Console& console) {
  if (!source.path.empty()) return source.path;
  if (source.dataset == "fashion-mnist") {
    require(fs::exists(kFashionFolder),
            "Fashion-MNIST is not in {}. Install the package dataset-fashion-mnist, "
            "or name a folder with --data",
            kFashionFolder);
    return kFashionFolder;
  }
  if (!variable("MNIST_DIR").empty()) return variable("MNIST_DIR");
  try {
    return cached_mnist(source.offline, console);
  } catch (const Error& error) {
    fail(
        "MNIST is not available: {}.\nPut train-images-idx3-ubyte, train-labels-idx1-ubyte, "
        "t10k-images-idx3-ubyte and "
        "t10k-labels-idx1-ubyte (plain or .gz) in a folder, and name it with --data or MNIST_DIR.",
        error.what());
  }
}

}  // namespace

data::Splits load(const Source& source, data::ReadOptions options, app::Console& console) {
  const std::string path = locate(source, console);
  options.label = source.label;
  options.ignore = source.ignore;
  options.form = source.form;
  options.on_progress = [&](int64_t done, int64_t all) { console.show_bar("pictures", done, all); };
  data::Splits splits = data::read_dataset(path, options);
  console.say("Data: {}", path);
  for (data::Examples* set : {&splits.train, &splits.test}) {
    for (const std::string& note : set->notes) console.say("  {}", note);
    for (std::string& name : set->labels.classes) {
      if (source.dataset == "fashion-mnist" && name.size() == 1 && std::isdigit(name[0]) != 0)
        name = kFashionClasses[name[0] - '0'];
    }
  }
  const data::Examples& first = splits.train.size() > 0 ? splits.train : splits.test;
  if (!first.are_pictures() && !all_finite(first.inputs)) console.say("  missing numbers get the training set's mean");
  return splits;
}

data::Splits load_as_in_version_1(const Source& source, const std::string& training_fingerprint,
                                  app::Console& console) {
  // It kept every column, made pictures grey, flattened colour arrays, and took square rows for pictures.
  app::Console quiet;
  quiet.silent = true;
  data::Schema schema = load(source, {}, quiet).train.schema;
  const Shape shape(schema.shape);
  schema.white = 0;
  schema.has_dim_files = false;
  schema.left_out.clear();
  const int64_t side = std::llround(std::sqrt(schema.width));
  for (const Shape& candidate :
       {shape.size() > 1 ? Shape{shape[-2], shape[-1]} : Shape{side, side}, Shape{schema.width}}) {
    schema.shape.assign(candidate.begin(), candidate.end());
    try {
      const auto [train, test] = load(source, {.schema = schema}, quiet);
      if (fingerprint(test.size() > 0 ? train : hold_out_test_set(train, quiet).train) == training_fingerprint)
        return load(source, {.schema = schema}, console);
    } catch (const Error&) {
      continue;  // the data does not fit this candidate
    }
  }
  fail("the run began with the data {}, and cannot go on with other data", training_fingerprint);
}

void require_classes(const data::Labels& labels) {
  const Tensor counts = index_add(zeros({labels.classes.size()}, kInt64), 0, labels.indices, ones_like(labels.indices));
  const auto classes = sum(counts > 0).item<int64_t>();
  require(classes > 1, "every training example is of the class \"{}\", so there is nothing to learn",
          labels.classes[labels.indices[0].item<size_t>()]);
  const auto lone = sum(counts == 1).item<int64_t>();
  const bool are_numbers =
      std::ranges::all_of(labels.classes, [](const std::string& name) { return data::parse_number(name).has_value(); });
  require(classes <= 30 || (are_numbers ? 5 * lone <= classes : 2 * lone <= labels.indices.numel()),
          "the labels take {} values, {} of them only once, so they are amounts or ids and not classes; "
          "backtape-mnist is a classifier, and does no regression",
          classes, lone);
}

std::string fingerprint(const data::Examples& examples) {
  // A thousand examples from all over the set tell sets apart, and cost nothing to hash.
  const Tensor sample = examples.inputs[Slice(0, None, 1 + examples.size() / 1000)].contiguous();
  const std::string sums = sha256(data::bytes_of(sample)) + sha256(data::bytes_of(examples.labels.indices));
  return fmt::format("{} examples, {}", examples.size(), sha256(sums).substr(0, 16));
}

data::Splits hold_out_test_set(const data::Examples& all, app::Console& console) {
  const data::HoldOut rows(all.size(), 0.2, 0);
  console.say("There is no labelled test set, so a seeded random {} of the {} examples are held out as one.",
              rows.held_out.numel(), all.size());
  return {all.select(rows.kept), all.select(rows.held_out)};
}

}  // namespace backtape::mnist
