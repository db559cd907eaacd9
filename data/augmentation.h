#pragma once

// Random changes to batches of pictures, for LoaderOptions::augment.

#include <backtape/data/loader.h>

namespace backtape::data {

/// Moves each picture by up to `most` pixels along each axis, filling in zeros. Pictures are the last
/// two axes or, for a batch of flat rows, have the given {height, width}.
Augmentation random_shift(int64_t most, const Shape& picture = {});

/// Mirrors each picture left to right, with probability ½.
Augmentation random_flip();

/// Pads each picture with zeros on all sides, and cuts out a random part of the given height and width.
Augmentation random_crop(int64_t height, int64_t width, int64_t padding = 0);

/// One after the other.
Augmentation compose(std::vector<Augmentation> steps);

}  // namespace backtape::data
