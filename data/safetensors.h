#pragma once

// safetensors, the format of models and checkpoints.

#include <backtape/autograd/tensor.h>
#include <backtape/data/path.h>

#include <map>

namespace backtape::data {

/// What a file holds: tensors and strings, each by name.
using NamedTensors = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

/// A whole file.
struct TensorFile {
  NamedTensors tensors;
  Metadata metadata{};
};

/// F16 and BF16 become float32, and integers other than U8 become int64.
TensorFile read_safetensors(const Path& path);
/// The files that Hugging Face's model.safetensors.index.json lists, as one.
TensorFile read_safetensors_shards(const Path& index);
TensorFile parse_safetensors(const Tensor& bytes);

/// Replaces the file in one step. The same contents always give the same bytes.
void write_safetensors(const Path& path, const TensorFile& file);

}  // namespace backtape::data
