#include <backtape/autograd/ops.h>
#include <backtape/data/dataset_files.h>
#include <backtape/data/files.h>
#include <backtape/data/folders.h>
#include <backtape/data/idx.h>

namespace backtape::data {
namespace {

Examples read_set(const SetFiles& files) {
  if (files.inputs.empty()) return {};
  const Tensor inputs = read_idx(files.inputs);
  const Tensor labels = read_idx(files.labels);
  Examples examples{naming(files.inputs, [&] { return as_inputs(inputs); }), naming(files.labels, [&] { return as_labels(labels); })};
  require(examples.size() == labels.size(0), "{} holds {} examples, but {} holds {} labels", files.inputs.string(),
          examples.size(), files.labels.string(), labels.size(0));
  return examples;
}

}  // namespace

Splits read_dataset(const Path& path, const ReadOptions& options) {
  const DatasetFiles files = naming(path, [&] { return find_dataset(path.c_str()); });
  Splits splits{.test = read_set(files.test)};
  if (!options.test_only || splits.test.size() == 0) splits.train = read_set(files.train);
  std::vector<std::string> classes = splits.train.labels.classes;
  classes.insert(classes.end(), splits.test.labels.classes.begin(), splits.test.labels.classes.end());
  classes = sorted_classes(classes);
  for (Examples* set : {&splits.train, &splits.test}) set->labels = renumbered(set->labels, classes);
  return splits;
}

}  // namespace backtape::data
