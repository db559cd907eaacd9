#pragma once

#include <filesystem>

#include "apps/mnist/classifier.h"

namespace backtape::mnist {

struct RunResults {
  const Classifier& classifier;
  const nn::History& history;
  std::string validation_name;  // of what was evaluated after each epoch
  data::Metadata settings;
  const data::Examples& test;
  Tensor probabilities;  // for the test set
};

/// Writes report.html and history.csv.
void write_report(const RunResults& run, const std::filesystem::path& folder);

}  // namespace backtape::mnist
