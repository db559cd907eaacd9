#include <backtape/autograd/kernels/parallel.h>
#include <backtape/autograd/ops.h>
#include <backtape/data/dataset_files.h>
#include <backtape/data/files.h>
#include <backtape/data/folders.h>
#include <backtape/data/idx.h>
#include <backtape/data/npy.h>
#include <backtape/data/numpy.h>
#include <backtape/data/pictures.h>
#include <backtape/data/table.h>

#include <algorithm>
#include <fstream>

namespace backtape::data {
namespace {

namespace fs = std::filesystem;

bool is_zip(const fs::path& path) {
  std::string start(4, 0);
  std::ifstream(path, std::ios::binary).read(start.data(), 4);
  return start == "PK\3\4";
}

/// IDX, NPY, or an NPZ of one array, told apart by their contents.
Tensor read_array(const fs::path& path) {
  if (is_zip(path)) {
    const NamedTensors arrays = read_npz(path);
    require(arrays.size() == 1, "{}: it holds {} arrays, not one", path.string(), arrays.size());
    return arrays.begin()->second;
  }
  const Tensor bytes = read_bytes(path);
  return naming(path, [&] { return bytes_of(bytes).starts_with(kNpyMagic) ? parse_npy(bytes) : parse_idx(bytes); });
}

struct NamedArray {
  std::string name;
  Tensor values;
};

Examples from_arrays(const NamedArray& inputs, const NamedArray& labels) {
  if (!inputs.values.defined()) return {};
  Examples examples{naming(inputs.name, [&] { return as_inputs(inputs.values); })};
  if (!labels.values.defined()) return examples;
  examples.labels = naming(labels.name, [&] { return as_labels(labels.values); });
  require(examples.size() == labels.values.size(0), "{} holds {} examples, but {} holds {} labels", inputs.name,
          examples.size(), labels.name, labels.values.size(0));
  return examples;
}

Examples read_arrays(const SetFiles& files) {
  const Tensor inputs = read_array(files.inputs);
  const Tensor labels = files.labels.empty() ? Tensor() : read_array(files.labels);
  return from_arrays({files.inputs, inputs}, {files.labels, labels});
}

Splits read_archive(const fs::path& path) {
  const NamedTensors arrays = read_npz(path);
  NamedArray slots[2][2];  // by [is test][is labels]
  for (const auto& [key, values] : arrays) {
    const FileName name(key);
    if ((!name.is_inputs && !name.is_labels && arrays.size() > 1) || name.family.starts_with("val")) continue;
    NamedArray& slot = slots[name.is_test ? 1 : 0][name.is_labels ? 1 : 0];
    require(!slot.values.defined(), "{} and {} look like the same part of the data", slot.name, key);
    slot = {path.string() + ": " + key, values};
  }
  require(slots[0][0].values.defined() || slots[1][0].values.defined(),
          "{}: it has no arrays named x_train and y_train, or x and y", path.string());
  return {from_arrays(slots[0][0], slots[0][1]), from_arrays(slots[1][0], slots[1][1])};
}

Examples read_class_folders(const fs::path& root, Shape size) {
  std::vector<std::pair<fs::path, int64_t>> files;
  std::vector<std::string> classes;
  for (const fs::path& folder : visible_entries(root)) {
    if (!fs::is_directory(folder)) {
      require(!has_picture_name(folder), "{}: this picture is in no class's folder", folder.string());
      continue;
    }
    for (const fs::path& file : visible_entries(folder)) files.emplace_back(file, std::ssize(classes));
    classes.push_back(folder.filename());
  }
  // Numbered files come in the order of their numbers, whatever their classes.
  std::ranges::stable_sort(files, [](const auto& a, const auto& b) { return is_named_before(a.first, b.first); });
  if (size.empty()) {
    size = read_picture(files[0].first).shape().part(0, 2);
    if (size.numel() > int64_t{128} * 128) size = {64, 64};
  }
  const Tensor pictures = zeros(size.inserted(0, std::ssize(files)), kUInt8);
  const Tensor labels = zeros({files.size()}, kInt64);
  kernels::parallel_for(std::ssize(files), std::ssize(files) * 50'000, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      pictures[i] = as_grey(read_picture(files[i].first), size[0], size[1]);
      labels[i] = files[i].second;
    }
  });
  return {pictures, renumbered({labels, classes}, sorted_classes(classes))};
}

/// EMNIST stores its pictures transposed, and numbers its letters from 1.
void undo_emnist(Examples& examples, const std::string& name) {
  if (!name.starts_with("emnist") || !examples.are_pictures()) return;
  examples.inputs = examples.inputs.mT().contiguous();
  for (int letter = 1; letter <= 26 && name.find("letters") != std::string::npos; ++letter) {
    std::ranges::replace(examples.labels.classes, std::to_string(letter),
                         std::string(1, static_cast<char>('A' + letter - 1)));
  }
}

Examples read_set(const SetFiles& files, const ReadOptions& options) {
  if (files.inputs.empty()) return {};
  if (fs::is_directory(files.inputs)) return read_class_folders(files.inputs, options.picture_size);
  const bool is_array = FileName(files.inputs).is_array || is_zip(files.inputs);
  Examples examples = is_array ? read_arrays(files) : read_table(files.inputs, options.label);
  undo_emnist(examples, plain_name(files.inputs));
  for (std::string& note : examples.notes) note = fmt::format("{}: {}", files.inputs.filename().string(), note);
  return examples;
}

Examples read_test_set(const SetFiles& files, const ReadOptions& options) {
  return has_table_name(files.inputs) ? read_examples(files.inputs, options) : read_set(files, options);
}

Splits read_splits(const DatasetFiles& files, ReadOptions options) {
  if (files.train.labels.empty() && files.test.inputs.empty() && is_zip(files.train.inputs))
    return read_archive(files.train.inputs);
  Splits splits;
  if (options.test_only) splits.test = read_test_set(files.test, options);
  if (splits.test.labels.indices.defined()) return splits;
  splits.train = read_set(files.train, options);
  if (splits.train.size() > 0) options.features = splits.train.inputs[0].numel();
  if (splits.train.size() > 0 && splits.train.are_pictures())
    options.picture_size = splits.train.inputs.shape().without(0);
  if (!options.test_only) splits.test = read_test_set(files.test, options);
  return splits;
}

}  // namespace

Splits read_dataset(const Path& path, const ReadOptions& options) {
  Splits splits = read_splits(naming(path, [&] { return find_dataset(path.c_str()); }), options);
  auto& [train, test] = splits;
  if (!test.labels.indices.defined() && train.size() > 0) test = {};
  require((train.size() > 0 ? train : test).labels.indices.defined(), "{}: its examples have no labels", path.c_str());
  if (train.size() > 0 && test.size() > 0) {
    require(train.inputs.shape().without(0) == test.inputs.shape().without(0),
            "{}: training examples have the shape {}, and test examples {}", path.c_str(),
            train.inputs.shape().without(0), test.inputs.shape().without(0));
  }
  std::vector<std::string> classes = train.labels.classes;
  classes.insert(classes.end(), test.labels.classes.begin(), test.labels.classes.end());
  classes = sorted_classes(classes);
  for (Examples* set : {&train, &test}) set->labels = renumbered(set->labels, classes);
  return splits;
}

Examples read_examples(const Path& path, const ReadOptions& options) {
  const bool is_unlabelled =
      options.features > 0 && !FileName(path.c_str()).is_array && count_columns(path) == options.features;
  return read_set({path.c_str(), {}}, is_unlabelled ? ReadOptions{.label = "none"} : options);
}

}  // namespace backtape::data
