#include <backtape/autograd/ops.h>
#include <backtape/data/examples.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

namespace backtape::data {
namespace {

constexpr int64_t kSmallestSide = 8;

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

/// The grid's values from 0 to 255, or nothing if they are not pixels.
Tensor as_pixels(const Tensor& grid, bool stored_as_grid) {
  if (grid.dtype() == kUInt8 && amax(grid).item() > 1) return grid;
  const double highest = amax(grid).item();
  if (amin(grid).item() < 0 || highest > 255) return {};
  const double factor = highest <= 1 ? 255 : 1;
  // Shades that were written with three decimals are still recognized.
  const double tolerance = highest <= 1 ? 0.13 : 1e-3;
  Tensor bytes = detail::allocate(grid.shape(), kUInt8);
  bool whole = true;
  for_bands(grid, [&](const Tensor& band, int64_t first) {
    if (!whole) return;
    const Tensor shades = band.to(kFloat32) * factor;
    const Tensor nearest = floor(shades + 0.5);
    whole = amax(abs(shades - nearest)).item() <= tolerance;
    slice(bytes, 0, first, first + band.size(0)).copy_(nearest);
  });
  if (whole) return bytes;
  return highest <= 1 || stored_as_grid ? grid.to(kFloat32) * factor : Tensor();
}

Labels text_labels(const Tensor& rows) {
  std::vector<std::string> names;
  for (int64_t i = 0; i < rows.size(0); ++i) {
    const std::string_view row(detail::data<char>(rows) + i * rows.size(1), rows.size(1));
    names.emplace_back(row.substr(0, row.find('\0')));
  }
  return renumbered({arange(rows.size(0)), names}, sorted_classes(names));
}

}  // namespace

Examples Examples::select(const Tensor& rows) const {
  const Tensor indices = labels.indices.defined() ? index_select(labels.indices, 0, rows) : Tensor();
  return {index_select(inputs, 0, rows), {indices, labels.classes}, columns};
}

Tensor as_inputs(const Tensor& array) {
  require(array.dim() >= 2 && array.numel() > 0, "an array of shape {} does not hold examples, one a row",
          array.shape());
  if (is_floating(array.dtype())) require_finite(array);
  const Tensor plain = array.dim() == 4 ? array.squeeze(array.size(1) == 1 ? 1 : 3) : array;
  const int64_t features = array.numel() / array.size(0);
  const bool is_grid = plain.dim() == 3;
  const int64_t height = is_grid ? plain.size(1) : std::llround(std::sqrt(features));
  const int64_t width = is_grid ? plain.size(2) : height;
  if (plain.dim() <= 3 && height * width == features && std::min(height, width) >= kSmallestSide) {
    const Tensor pixels = as_pixels(plain.reshape({-1, height, width}), is_grid);
    if (pixels.defined()) return pixels.contiguous();
  }
  return array.reshape({-1, features}).to(kFloat32).contiguous();
}

Labels as_labels(const Tensor& array) {
  require((array.dim() == 1 || array.dim() == 2) && array.numel() > 0, "an array of shape {} does not hold labels",
          array.shape());
  if (array.dim() == 2 && array.dtype() == kUInt8 && array.size(1) > 1 && amin(select(array, 1, 0)).item() >= ' ')
    return text_labels(array.contiguous());
  Tensor values = array.dim() == 2 ? select(array, 1, 0) : array;
  if (array.dim() == 2 && array.size(1) > 1) {
    const bool is_one_hot = all(sum(array == 1, 1) == 1).item<bool>() && all(sum(array != 0, 1) == 1).item<bool>();
    require(is_one_hot || (array.size(1) == 8 && array.dtype() == kInt64),
            "labels of shape {} are neither one-hot rows nor QMNIST's eight columns", array.shape());
    if (is_one_hot) values = argmax(array, 1);
  }
  const Tensor whole = values.to(kInt64).contiguous();
  if (const Tensor wrong = nonzero(whole.to(values.dtype()) != values); wrong.numel() > 0) {
    const auto at = wrong[0].item<int64_t>();
    fail("the label of example {} is {}, which is not a whole number", at + 1, values[at].item());
  }
  std::map<int64_t, int64_t> numbers;
  for (const int64_t value : whole.span<int64_t>()) numbers.try_emplace(value);
  Labels labels{detail::allocate(whole.shape(), kInt64)};
  for (auto& [value, number] : numbers) {
    number = std::ssize(labels.classes);
    labels.classes.push_back(std::to_string(value));
  }
  std::ranges::transform(whole.span<int64_t>(), detail::data<int64_t>(labels.indices),
                         [&](int64_t value) { return numbers[value]; });
  return labels;
}

Labels renumbered(const Labels& labels, const std::vector<std::string>& classes) {
  if (!labels.indices.defined() || labels.classes == classes) return {labels.indices, classes};
  std::map<std::string_view, int64_t> numbers;
  for (const std::string& name : classes) numbers.try_emplace(name, std::ssize(numbers));
  std::vector<int64_t> mapping;
  for (const std::string& name : labels.classes) mapping.push_back(numbers.contains(name) ? numbers[name] : -1);
  const Tensor indices = index_select(tensor(mapping), 0, labels.indices);
  if (amin(indices).item() < 0) {
    const auto at = argmin(indices).item<int64_t>();
    fail("example {} is of the class \"{}\", which is not among the {} known", at + 1,
         labels.classes[labels.indices[at].item<size_t>()], classes.size());
  }
  return {indices, classes};
}

std::vector<std::string> sorted_classes(std::vector<std::string> names) {
  std::ranges::sort(names, {}, [](const std::string& name) {
    int64_t value = 0;
    const bool is_text =
        std::from_chars(name.data(), name.data() + name.size(), value).ptr != name.data() + name.size();
    return std::tuple(is_text, is_text ? 0 : value, std::string_view(name));
  });
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

}  // namespace backtape::data
