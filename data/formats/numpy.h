#pragma once

// NumPy's files: one array in NPY, and several by name in NPZ.

#include <backtape/data/safetensors.h>

namespace backtape::data {

/// Either byte order and memory order. Integers other than uint8 become int64, and float16 float32.
/// Strings become float64 if all are numbers, and otherwise zero-padded UTF-8 along one more axis.
Tensor read_npy(const Path& path);
/// The same for a file's bytes, which the result may take over.
Tensor parse_npy(const Tensor& bytes);
NamedTensors read_npz(const Path& path);

/// Both replace the file in one step.
void write_npy(const Path& path, const Tensor& array);
void write_npz(const Path& path, const NamedTensors& arrays, bool compressed = false);

}  // namespace backtape::data
