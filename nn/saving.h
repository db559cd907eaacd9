#pragma once

// Models and checkpoints on disk, both as safetensors.

#include <backtape/data/loader.h>
#include <backtape/nn/module.h>
#include <backtape/nn/optim/schedules.h>

namespace backtape::nn {

/// Writes the model's state under PyTorch's names, replacing the file in one step.
void save(const Module& model, const data::Path& path, const data::Metadata& metadata = {});

/// A file's metadata, and the names that were skipped.
struct Loaded : data::Metadata, IncompatibleKeys {};

/// Reads the state as `load_state_dict` does. A path that ends in ".json" is an index of shards.
Loaded load(Module& model, const data::Path& path, bool strict = true);

/// Everything that decides how a run goes on, with the calling thread's random state.
struct Run {
  Module& model;
  Optimizer& optimizer;
  data::DataLoader* loader = nullptr;
  Schedule* schedule = nullptr;
};

/// `extra` holds whatever else you want back.
void save_checkpoint(const Run& run, const data::Path& path, const data::TensorFile& extra = {});

/// Puts the run where it was, and returns `extra`. If the file does not fit, or its metadata differs
/// from one of the `settings`, nothing changes.
data::TensorFile load_checkpoint(const Run& run, const data::Path& path, const data::Metadata& settings = {});

}  // namespace backtape::nn
