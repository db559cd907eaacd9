// The ops of joining.h that are composed of views and copies.

#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/indices.h>

#include <algorithm>

namespace backtape {
namespace {

using namespace detail;

/// Makes an axis `count` times as long, by a new one before or after it.
Tensor stretched(const Tensor& x, int64_t axis, int64_t count, bool interleaves) {
  require(count >= 0, "cannot repeat {} a negative number of times: {}", x.shape(), count);
  const int64_t place = axis + (interleaves ? 1 : 0);
  return x.unsqueeze(place).expand(x.shape().inserted(place, count)).clone().flatten(axis, axis + 1);
}

/// The `count` slices beyond one end of an axis.
Tensor margin(const Tensor& x, int64_t axis, int64_t count, bool is_after, PadMode mode) {
  const int64_t size = x.size(axis);
  require(
      count == 0 || (size > 0 && (mode == PadMode::Replicate || count <= size - (mode == PadMode::Reflect ? 1 : 0))),
      "axis {} of {} is too short to be padded by {} in this mode", axis, x.shape(), count);
  if (count == 0 || mode == PadMode::Circular) return narrow(x, axis, is_after ? 0 : size - count, count);
  if (mode == PadMode::Replicate)
    return narrow(x, axis, is_after ? size - 1 : 0, 1).expand(x.shape().with(axis, count));
  return flip(narrow(x, axis, is_after ? size - 1 - count : 1, count), axis);
}

}  // namespace

Tensor pad(const Input& x, ArrayRef<int64_t> amounts, PadMode mode) {
  const OpScope scope("pad", x.where);
  if (mode == PadMode::Zeros || amounts.empty() || amounts.size() % 2 != 0 || std::ssize(amounts) > 2 * x.dim())
    return pad(x, amounts);
  Tensor result = x;
  for (int64_t pair = 0; pair < std::ssize(amounts) / 2; ++pair) {
    const int64_t axis = x.dim() - 1 - pair;
    const auto [before, after] = std::pair(amounts[2 * pair], amounts[2 * pair + 1]);
    const auto crop = [&](const Tensor& t) {
      const int64_t first = std::max<int64_t>(-before, 0);
      return before >= 0 && after >= 0 ? t : narrow(t, axis, first, t.size(axis) - first + std::min<int64_t>(after, 0));
    };
    if (mode == PadMode::Circular) result = crop(result);
    result = cat({margin(result, axis, std::max<int64_t>(before, 0), false, mode), result,
                  margin(result, axis, std::max<int64_t>(after, 0), true, mode)},
                 axis);
    if (mode != PadMode::Circular) result = crop(result);
  }
  return result;
}

Tensor repeat(const Input& x, const Shape& counts) {
  const OpScope scope("repeat", x.where);
  require(counts.size() >= x.dim(), "the counts {} are fewer than the axes of {}", counts, x.shape());
  Tensor result = std::ranges::count(counts, 1) == counts.size() ? x.clone() : Tensor(x);
  while (result.dim() < counts.size()) result = result.unsqueeze(0);
  for (int64_t axis = counts.size(); axis-- > 0;) {
    if (counts[axis] != 1) result = stretched(result, axis, counts[axis], false);
  }
  return result;
}

Tensor tile(const Input& x, const Shape& counts) {
  const OpScope scope("tile", x.where);
  return counts.size() < x.dim() ? tile(x, counts.inserted(0, 1)) : repeat(x, counts);
}

Tensor repeat_interleave(const Input& x, const Operand& counts, std::optional<Axis> axis) {
  const OpScope scope("repeat_interleave", x.where);
  const Tensor values = axis ? Tensor(x) : x.flatten();
  const int64_t along = wrap_axis(axis.value_or(0), values.shape());
  require((counts.tensor != nullptr ? counts.tensor->dtype() : counts.number.dtype()) == kInt64,
          "the counts must be integers");
  if (counts.tensor == nullptr) return stretched(values, along, static_cast<int64_t>(counts.number.real()), true);
  require_known_size(*counts.tensor, "use index_select");
  const Tensor each = counts.tensor->expand({values.size(along)}).contiguous();
  pool::Vector<int64_t> index;
  check_all(each >= 0, "a count is negative");
  index.reserve(Shape(sum(each).item<int64_t>()).numel());
  for (int64_t i = 0; const int64_t count : each.span<int64_t>()) index.insert(index.end(), count, i++);
  return slices_at(values, along, tensor(index));
}

Tensor roll(const Input& x, const Shape& shifts, const Shape& axes) {
  const OpScope scope("roll", x.where);
  if (axes.empty() && shifts.size() == 1) return roll(x.flatten(), shifts, 0).reshape(x.shape());
  require(shifts.size() == axes.size() && !axes.empty(), "the shifts {} do not fit the axes {}", shifts, axes);
  Tensor result = x;
  for (int64_t i = 0; i < axes.size(); ++i) {
    const int64_t size = std::max<int64_t>(x.size(wrap_axis(axes[i], x.shape())), 1);
    if (is_exporting()) {
      const Tensor places = arange(x.size(axes[i]));
      result = index_select(result, axes[i], (places - shifts[i]) % size);
      continue;
    }
    const int64_t cut = size - (shifts[i] % size + size) % size;
    result = cat({slice(result, axes[i], cut), slice(result, axes[i], 0, cut)}, axes[i]);
  }
  return result;
}

std::vector<Tensor> meshgrid(ArrayRef<Tensor> vectors, Indexing indexing, Location where) {
  const OpScope scope("meshgrid", where);
  const auto axis_of = [&](size_t i) {
    return static_cast<int64_t>(indexing == Indexing::XY && vectors.size() > 1 && i < 2 ? 1 - i : i);
  };
  Shape shape = Shape::filled(std::ssize(vectors), 1);
  for (size_t i = 0; i < vectors.size(); ++i) {
    require(vectors[i].dim() <= 1, "takes vectors, and tensor {} has the shape {}", i, vectors[i].shape());
    shape[axis_of(i)] = vectors[i].numel();
  }
  std::vector<Tensor> grids;
  for (const Tensor& vector : vectors)
    grids.push_back(
        vector.reshape(Shape::filled(shape.size(), 1).with(axis_of(grids.size()), vector.numel())).expand(shape));
  return grids;
}

Tensor pixel_shuffle(const Input& x, Integer factor) {
  const OpScope scope("pixel_shuffle", x.where);
  require(x.dim() >= 3 && factor > 0 && x.size(-3) % factor == 0 && x.size(-3) / factor % factor == 0,
          "the channels of {} are no multiple of the square of {}", x.shape(), factor);
  const int64_t side = factor;
  const Shape shape =
      x.shape().with(-3, x.size(-3) / side / side).with(-2, x.size(-2) * side).with(-1, x.size(-1) * side);
  const Tensor parts =
      x.reshape({x.shape().part(0, x.dim() - 3).numel(), shape[-3], side, side, x.size(-2), x.size(-1)});
  // Channels that lie last in memory stay there.
  const bool are_last = x.strides()[-3] == 1 && x.size(-3) > 1;
  const Tensor moved = are_last ? parts.permute({0, 4, 2, 5, 3, 1}) : parts.permute({0, 1, 4, 2, 5, 3});
  const Tensor copy = side == 1 ? moved.clone() : moved.contiguous();
  return (are_last ? copy.permute({0, 5, 1, 2, 3, 4}) : copy).reshape(shape);
}

}  // namespace backtape
