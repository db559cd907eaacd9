#include <backtape/autograd/ops.h>
#include <backtape/data/formats/examples.h>

#include <algorithm>
#include <cmath>

namespace backtape::data {
namespace {

constexpr int64_t kSmallestSide = 8;
constexpr double kDimmestWhite = 64;  // for pixels of 0 to 255

/// Calls `visit(band, first row)` on bands of rows, so that temporaries stay small.
void for_bands(const Tensor& array, const auto& visit) {
  const int64_t rows = std::max<int64_t>(1, (int64_t{1} << 16) / (array.numel() / array.size(0)));
  for (int64_t first = 0; first < array.size(0); first += rows) visit(slice(array, 0, first, first + rows), first);
}

void require_finite(const Tensor& array) {
  for_bands(array, [](const Tensor& band, int64_t first) {
    if (all_finite(band.to(kFloat32))) return;
    fail("example {} holds NaN, infinity or a number too large for float32",
         first + 1 + nonzero(!isfinite(band.to(kFloat32)))[{0, 0}].item<int64_t>());
  });
}

/// The values times `factor` as bytes, or nothing if they are not within `tolerance` of whole numbers.
Tensor as_bytes(const Tensor& values, double factor, double tolerance) {
  if (values.dtype() == kUInt8 && factor == 1) return values;
  Tensor bytes = empty(values.shape(), kUInt8);
  bool whole = true;
  for_bands(values, [&](const Tensor& band, int64_t first) {
    if (!whole) return;
    const Tensor shades = clamp(band.to(kFloat32) * factor, 0, 255);
    const Tensor nearest = floor(shades + 0.5);
    whole = amax(abs(shades - nearest)).item() <= tolerance;
    slice(bytes, 0, first, first + band.size(0)).copy_(nearest);
  });
  return whole ? bytes : Tensor();
}

/// The array as [count, height, width] or [count, 3, height, width], if its axes say so.
Tensor as_grid(const Tensor& array) {
  Tensor grid = array;
  if (grid.dim() == 4 && grid.size(1) != 1 && grid.size(1) != 3) grid = grid.permute({0, 3, 1, 2});
  if (grid.dim() == 4 && grid.size(1) == 1) grid = grid.squeeze(1);
  return grid.dim() == 3 || (grid.dim() == 4 && grid.size(1) == 3) ? grid : Tensor();
}

Tensor in_grey(const Tensor& colours) {
  Tensor grey = empty(colours.shape().without(1), colours.dtype() == kUInt8 ? kUInt8 : kFloat32);
  for_bands(colours, [&](const Tensor& band, int64_t first) {
    const Tensor shades = matmul(band.permute({0, 2, 3, 1}).to(kFloat32), tensor({0.299, 0.587, 0.114}));
    slice(grey, 0, first, first + band.size(0)).copy_(grey.dtype() == kUInt8 ? floor(shades + 0.5) : shades);
  });
  return grey;
}

bool is_grey(const Tensor& grid) {
  return grid.dim() == 3 ||
         (equal(select(grid, 1, 0), select(grid, 1, 1)) && equal(select(grid, 1, 0), select(grid, 1, 2)));
}

/// Whether neighbours above and below are more alike than far ones, as a picture's are and features' are not.
bool is_smooth(const Tensor& grid) {
  const Tensor sample = grid[Slice(0, None, 1 + grid.numel() / (1 << 18))].to(kFloat32);
  const auto gap = [&](int64_t down, int64_t right) {
    const Tensor moved = sample[{Slice(), Slice(down), Slice(right)}];
    return mean(abs(moved - sample[{Slice(), Slice(0, moved.size(1)), Slice(0, moved.size(2))}])).item();
  };
  return std::min(gap(1, 0), gap(0, 1)) < 0.8 * gap(grid.size(1) / 2, grid.size(2) / 2);
}

class ArrayReader {
 public:
  ArrayReader(const Tensor& array, const ReadOptions& options)
      : array_(array), options_(options), features_(array.numel() / array.size(0)) {}

  Examples read() {
    Examples examples;
    examples.schema = options_.schema ? *options_.schema : decide();
    examples.inputs = examples.schema.shape.size() == 1 ? rows(examples.schema) : pictures(examples);
    return examples;
  }

 private:
  Schema decide() {
    Schema features{.shape = {features_}, .width = features_};
    if (options_.form == Form::Features) return features;
    const bool is_flat = array_.dim() == 2;
    const int64_t side = std::llround(std::sqrt(features_));
    const Tensor grid = is_flat && side * side == features_ ? array_.reshape({-1, side, side}) : as_grid(array_);
    const bool is_asked = options_.form != Form::Detect;
    require(grid.defined() || !is_asked, "examples of shape {} cannot be pictures", array_.shape().without(0));
    if (!grid.defined() || (!is_asked && std::min(grid.size(-2), grid.size(-1)) < kSmallestSide)) return features;

    measure();
    if (lowest_ < -0.1 || highest_ > 255.5) {
      require(!is_asked, "values from {} to {} cannot be pixels", lowest_, highest_);
      return features;
    }
    const double white = highest_ <= 1 || is_fraction_ ? 1 : highest_ < kDimmestWhite ? std::ceil(highest_) : 255;
    // Flat rows are pixels only if they have 8-bit shades, or look like pictures.
    const bool has_shades = white == 1 ? is_fraction_ && as_bytes(grid, 255, kWrittenError).defined()
                                       : white == 255 && as_bytes(grid, 1, 1e-3).defined();
    if (is_flat && !is_asked && !has_shades && !is_smooth(grid)) return features;
    const Shape shape = options_.form == Form::GreyPictures || is_grey(grid) ? Shape{grid.size(-2), grid.size(-1)}
                                                                             : grid.shape().without(0);
    return {.shape = {shape.begin(), shape.end()}, .white = white, .width = features_};
  }

  void measure() {
    if (std::exchange(is_measured_, true)) return;
    lowest_ = array_.dtype() == kUInt8 ? 0 : amin(array_).item();
    highest_ = amax(array_).item();
    is_fraction_ = highest_ < 2 && is_floating(array_.dtype()) && !as_bytes(array_, 1, 0).defined();
  }

  [[noreturn]] void refuse_shape(const Schema& schema) const {
    fail("its examples have the shape {}, and those of the training set {}", array_.shape().without(0),
         Shape(schema.shape));
  }

  Tensor rows(const Schema& schema) const {
    if (features_ != schema.shape[0]) refuse_shape(schema);
    return array_.reshape({-1, features_}).to(options_.exact ? kFloat64 : kFloat32).contiguous();
  }

  /// The training set's, unless these pixels are plainly on the other usual scale.
  double white_for(const Schema& schema) {
    measure();
    if (schema.white == 0) return highest_ <= 1 || is_fraction_ ? 1 : 255;
    if (schema.white == 255 && is_fraction_) return 1;
    return schema.white == 1 && highest_ >= kDimmestWhite ? 255 : schema.white;
  }

  Tensor pictures(Examples& examples) {
    const Shape shape(examples.schema.shape);
    const Shape size{shape[-2], shape[-1]};
    Tensor grid =
        features_ == size.numel() && array_.dim() == 2 ? array_.reshape(size.inserted(0, -1)) : as_grid(array_);
    if (!grid.defined() || grid.size(-2) != size[0] || grid.size(-1) != size[1]) refuse_shape(examples.schema);
    const double white = white_for(examples.schema);
    require(lowest_ >= -white / 4 && highest_ <= 1.5 * white + 0.5,
            "its pixels run from {:.6g} to {:.6g}, and those of the training set from 0 to {}", lowest_, highest_,
            white);
    if (!options_.schema) {
      examples.notes.push_back(fmt::format("the examples are {} pictures of {} × {}, with pixels from 0 to {}{}",
                                           shape.size() == 3 ? "colour" : "grey", size[1], size[0], white,
                                           array_.dim() == 2 ? "; if they are not, add --as features" : ""));
    } else if (examples.schema.white != 0 && (white != examples.schema.white || 16 * highest_ < white)) {
      examples.notes.push_back(
          fmt::format("its brightest pixel is {:.6g}, and {} is taken for white", highest_, white));
    }

    if (grid.dim() == 4 && shape.size() == 2) grid = is_grey(grid) ? select(grid, 1, 0) : in_grey(grid);
    const Tensor bytes = as_bytes(grid, 255 / white, white == 1 ? kWrittenError : white == 255 ? 1e-3 : 0.5);
    grid = bytes.defined() ? bytes : clamp(grid.to(kFloat32) * (255 / white), 0, 255);
    if (grid.dim() == 3 && shape.size() == 3) grid = grid.unsqueeze(1).expand(shape.inserted(0, grid.size(0)));
    return grid.contiguous();
  }

  static constexpr double kWrittenError = 0.13;  // of a shade that was written with three decimals

  const Tensor& array_;
  const ReadOptions& options_;
  int64_t features_;
  bool is_measured_ = false;
  double lowest_ = 0;
  double highest_ = 0;
  bool is_fraction_ = false;  // the values lie from 0 to about 1, and not only at the ends
};

}  // namespace

Examples Examples::select(const Tensor& rows) const {
  const Tensor indices = labels.indices.defined() ? index_select(labels.indices, 0, rows) : Tensor();
  return {.inputs = index_select(inputs, 0, rows),
          .labels = {indices, labels.classes},
          .columns = columns,
          .schema = schema};
}

Examples as_examples(const Tensor& array, const ReadOptions& options) {
  require(array.dim() >= 2 && array.numel() > 0, "an array of shape {} does not hold examples, one a row",
          array.shape());
  if (is_floating(array.dtype())) require_finite(array);
  return ArrayReader(array, options).read();
}

bool is_picture_width(size_t numbers) {
  const int64_t side = std::llround(std::sqrt(numbers));
  return side >= kSmallestSide && std::cmp_equal(side * side, numbers);
}

}  // namespace backtape::data
