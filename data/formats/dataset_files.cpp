#include <backtape/autograd/ops.h>
#include <backtape/data/files.h>
#include <backtape/data/formats/dataset_files.h>
#include <backtape/data/formats/folders.h>
#include <backtape/data/formats/idx.h>
#include <backtape/data/formats/npy.h>
#include <backtape/data/formats/numpy.h>
#include <backtape/data/formats/picture_folders.h>
#include <backtape/data/formats/table.h>
#include <backtape/data/formats/zip.h>

#include <algorithm>

namespace backtape::data {
namespace {

namespace fs = std::filesystem;

bool is_npz(const fs::path& path) {
  return is_zip(path) && (FileName(path).is_array ||
                          std::ranges::any_of(naming(path, [&] { return zipped_names(path); }),
                                              [](const std::string& name) { return name.ends_with(".npy"); }));
}

/// IDX, NPY, or an NPZ of one array, told apart by their contents.
Tensor read_array(const fs::path& path) {
  if (is_npz(path)) {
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

Examples from_arrays(const NamedArray& inputs, const NamedArray& labels, const ReadOptions& options) {
  if (!inputs.values.defined()) return {};
  Examples examples = naming(inputs.name, [&] { return as_examples(inputs.values, options); });
  if (!labels.values.defined()) return examples;
  examples.labels = naming(labels.name, [&] { return as_labels(labels.values); });
  require(examples.size() == labels.values.size(0), "{} holds {} examples, but {} holds {} labels", inputs.name,
          examples.size(), labels.name, labels.values.size(0));
  return examples;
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

Examples read_file_pair(const SetFiles& files, ReadOptions options) {
  const bool has_table_labels = has_table_name(files.labels);
  Examples examples;
  if (FileName(files.inputs).is_array || is_npz(files.inputs)) {
    const Tensor inputs = read_array(files.inputs);
    const Tensor labels = files.labels.empty() || has_table_labels ? Tensor() : read_array(files.labels);
    examples = from_arrays({files.inputs, inputs}, {files.labels, labels}, options);
  } else {
    require(files.labels.empty() || has_table_labels, "the labels of {} must be a table too", files.inputs.string());
    if (has_table_labels) options.label = "none";
    examples = read_table_as(files.inputs, options);
  }
  if (!has_table_labels) return examples;
  examples.labels = read_table_labels(files.labels, examples);
  examples.notes.push_back("the labels are in " + files.labels.filename().string());
  return examples;
}

Examples read_set(const SetFiles& files, const ReadOptions& options) {
  if (files.inputs.empty()) return {};
  Examples examples =
      fs::is_directory(files.inputs) ? read_class_folders(files.inputs, options) : read_file_pair(files, options);
  undo_emnist(examples, plain_name(files.inputs));
  const fs::path name = (files.inputs.has_filename() ? files.inputs : files.inputs.parent_path()).filename();
  for (std::string& note : examples.notes) note = fmt::format("{}: {}", name.string(), note);
  return examples;
}

/// `read(is_test, options)` reads one of the two sets.
Splits read_splits(const std::function<Examples(bool, const ReadOptions&)>& read, ReadOptions options) {
  Splits splits;
  if (options.test_only) splits.test = read(true, options);
  if (splits.test.labels.indices.defined()) return splits;
  splits.train = read(false, options);
  if (options.test_only) return splits;
  if (splits.train.size() > 0) options.schema = splits.train.schema;
  if (splits.train.size() > 0) options.label.clear();  // the schema knows it, and a test set may lack it
  splits.test = read(true, options);
  return splits;
}

Splits read_archive(const fs::path& path, const ReadOptions& options) {
  const NamedTensors arrays = read_npz(path);
  const bool has_test = std::ranges::any_of(arrays, [](const auto& named) { return FileName(named.first).is_test; });
  NamedArray slots[2][2];  // by [is test][is labels]
  for (const auto& [key, values] : arrays) {
    const FileName name(key);
    if ((!name.is_inputs && !name.is_labels && arrays.size() > 1) || (name.is_validation && has_test)) continue;
    NamedArray& slot = slots[name.is_test || name.is_validation ? 1 : 0][name.is_labels ? 1 : 0];
    require(!slot.values.defined(), "{} and {} look like the same part of the data", slot.name, key);
    slot = {path.string() + ": " + key, values};
  }
  require(slots[0][0].values.defined() || slots[1][0].values.defined(),
          "{}: it has no arrays named x_train and y_train, or x and y", path.string());
  const auto read = [&](bool is_test, const ReadOptions& settled) {
    const auto& [inputs, labels] = slots[is_test ? 1 : 0];
    return from_arrays(inputs, labels, settled);
  };
  return read_splits(read, options);
}

/// Gives both sets the same classes, spelled as the schema or else the training set spells them.
void unite_classes(Splits& splits, const ReadOptions& options) {
  auto& [train, test] = splits;
  if (options.schema) respell(train.labels.classes, options.schema->classes, train.notes);
  const bool has_training = train.size() > 0;
  respell(test.labels.classes, has_training || !options.schema ? train.labels.classes : options.schema->classes,
          test.notes);
  const std::set<std::string> learned(train.labels.classes.begin(), train.labels.classes.end());
  std::vector<std::string> classes = train.labels.classes;
  for (const std::string& name : test.labels.classes) {
    if (!learned.contains(name)) classes.push_back(name);
  }
  if (const size_t known = train.labels.classes.size(); has_training && classes.size() > known) {
    test.notes.push_back(fmt::format(
        "the test set has {} that the training set lacks, such as \"{}\"",
        classes.size() == known + 1 ? "a class" : fmt::format("{} classes", classes.size() - known), classes[known]));
  }
  classes = sorted_classes(classes);
  for (Examples* set : {&train, &test}) {
    set->labels = renumbered(set->labels, classes);
    set->schema.classes = classes;
  }
}

}  // namespace

Splits read_dataset(const Path& path, const ReadOptions& options) {
  const DatasetFiles files = naming(path, [&] { return find_dataset(path.c_str()); });
  const auto read = [&](bool is_test, const ReadOptions& settled) {
    return read_set(is_test ? files.test : files.train, settled);
  };
  const bool is_archive = files.train.labels.empty() && files.test.inputs.empty() && is_npz(files.train.inputs);
  Splits splits = is_archive ? read_archive(files.train.inputs, options) : read_splits(read, options);
  auto& [train, test] = splits;
  if (!test.labels.indices.defined() && train.size() > 0) test = {};
  require((train.size() > 0 ? train : test).labels.indices.defined(), "{}: its examples have no labels", path.c_str());
  unite_classes(splits, options);
  return splits;
}

Examples read_examples(const Path& path, const ReadOptions& options) { return read_set({path.c_str(), {}}, options); }

}  // namespace backtape::data
