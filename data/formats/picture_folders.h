#pragma once

// Examples from a folder of pictures for each class.

#include <backtape/data/formats/examples.h>
#include <backtape/data/path.h>

namespace backtape::data {

Examples read_class_folders(const Path& root, const ReadOptions& options);

/// What `read_picture` gave, as one example of the schema's size, channels and brightness.
Tensor as_example(const Tensor& picture, const Schema& schema);

}  // namespace backtape::data
