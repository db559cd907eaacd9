#pragma once

// IDX, the format of MNIST and its relatives.

#include <backtape/autograd/tensor.h>
#include <backtape/data/path.h>

namespace backtape::data {

/// The array in an IDX file of any element type, plain or gzipped.
Tensor read_idx(const Path& path);

/// The same for a file's bytes, which the result may take over.
Tensor parse_idx(const Tensor& bytes);

}  // namespace backtape::data
