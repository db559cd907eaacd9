#pragma once

// Where the data comes from: --data, MNIST_DIR, the user's cache, or a download.

#include <backtape/data/formats/dataset_files.h>

#include "apps/common/console.h"

namespace backtape::mnist {

struct Source {
  std::string path;
  std::string dataset = "mnist";
  std::string label;
  std::vector<std::string> ignore;
  data::Form form = data::Form::Detect;
  bool offline = false;
};

/// The named data, fetched if need be. It never substitutes other data.
data::Splits load(const Source& source, data::ReadOptions options, app::Console& console);

/// The data as the run that began with this fingerprint read it, for a checkpoint that backtape 0.1 wrote.
data::Splits load_as_in_version_1(const Source& source, const std::string& training_fingerprint, app::Console& console);

/// Refuses labels that a classifier cannot learn: one class alone, or amounts such as prices.
void require_classes(const data::Labels& labels);

/// Tells one set of examples from another.
std::string fingerprint(const data::Examples& examples);

/// Splits a fifth off a set that came without a test set, the same for every run, and says so.
data::Splits hold_out_test_set(const data::Examples& all, app::Console& console);

}  // namespace backtape::mnist
