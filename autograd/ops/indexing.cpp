#include <backtape/autograd/ops.h>
#include <backtape/autograd/storage.h>

#include <algorithm>

namespace backtape {
namespace {

using namespace detail;

/// A tensor of indices for one axis.
struct Pick {
  int64_t axis;
  Tensor index;
};

int64_t axes_taken_by(const Index& index) {
  if (const auto* tensor = std::get_if<Tensor>(&index.value)) return tensor->dtype() == kBool ? tensor->dim() : 1;
  return std::holds_alternative<int64_t>(index.value) || std::holds_alternative<Slice>(index.value) ? 1 : 0;
}

void add_picks(pool::Vector<Pick>& picks, const Tensor& x, int64_t axis, const Tensor& index) {
  if (index.dtype() != kBool) {
    require(!is_floating(index.dtype()), "an index tensor must be int64 or bool, and is {}", index.dtype());
    const Tensor wide = index.to(kInt64);
    const int64_t size = x.shape()[axis];
    picks.push_back({axis, checked_indices(where(wide < 0 && wide >= -size, wide + size, wide), size)});
    return;
  }
  require(index.dim() > 0 && index.shape() == x.shape().part(axis, axis + index.dim()),
          "a mask of shape {} does not fit {} at axis {}", index.shape(), x.shape(), axis);
  const Tensor places = nonzero(index);
  for (int64_t i = 0; i < index.dim(); ++i) picks.push_back({axis + i, select(places, 1, i)});
}

/// The picked axes give way to the indices' broadcast shape: in place if they are adjacent, else in front.
Tensor apply_picks(const Tensor& x, pool::Vector<Pick> picks) {
  const int64_t count = std::ssize(picks);
  const int64_t at = picks.back().axis - picks.front().axis + 1 == count ? picks.front().axis : 0;
  Shape order;
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (std::ranges::find(picks, axis, &Pick::axis) == picks.end()) order.push_back(axis);
  }
  // Taken in memory order, the picked axes merge without a copy.
  std::ranges::sort(picks, std::greater(),
                    [&](const Pick& pick) { return std::pair(x.strides()[pick.axis], -pick.axis); });
  Tensor flat_index;
  for (int64_t i = 0; i < count; ++i) {
    order = order.inserted(at + i, picks[i].axis);
    flat_index = i == 0 ? picks[i].index : flat_index * x.shape()[picks[i].axis] + picks[i].index;
  }
  const Tensor rows = index_select(x.permute(order).flatten(at, at + count - 1), at, flat_index.flatten());
  Shape shape = rows.shape().without(at);
  for (int64_t i = 0; i < flat_index.dim(); ++i) shape = shape.inserted(at + i, flat_index.shape()[i]);
  return rows.reshape(shape);
}

}  // namespace

Tensor Tensor::operator[](const Index& index) const& { return operator[](std::initializer_list<Index>{index}); }
Tensor Tensor::operator[](const Index& index) && { return std::move(*this)[std::initializer_list<Index>{index}]; }

Tensor Tensor::operator[](std::initializer_list<Index> indices) && {
  const Tensor last_handle = std::move(*this);
  return last_handle[indices];
}

Tensor Tensor::operator[](std::initializer_list<Index> indices) const& {
  const OpScope scope("index", indices.size() > 0 ? indices.begin()->where : Location());
  int64_t spare_axes = dim();
  for (const Index& index : indices) spare_axes -= axes_taken_by(index);
  require(spare_axes >= 0, "too many indices for the shape {}", shape());

  Tensor result = *this;
  pool::Vector<Pick> picks;
  int64_t axis = 0;
  for (const Index& index : indices) {
    if (const auto* position = std::get_if<int64_t>(&index.value)) {
      result = select(result, axis, *position);
    } else if (const auto* range = std::get_if<Slice>(&index.value)) {
      if (range->start || range->stop || range->step != 1)
        result = slice(result, axis, range->start, range->stop, range->step);
      ++axis;
    } else if (const auto* tensor = std::get_if<Tensor>(&index.value)) {
      add_picks(picks, result, axis, *tensor);
      axis += axes_taken_by(index);
    } else if (std::holds_alternative<EllipsisType>(index.value)) {
      require(spare_axes >= 0, "an index can have only one Ellipsis");
      axis += std::exchange(spare_axes, -1);
    } else {
      result = result.unsqueeze(axis++);
    }
  }
  if (picks.empty()) return result;
  const bool is_view_in_pytorch = std::ranges::all_of(picks, [](const Pick& pick) { return pick.index.dim() == 0; });
  result = apply_picks(result, std::move(picks));
  result.impl().storage->is_indexed_copy = true;
  if (is_view_in_pytorch) stand_in_for_view(result, *this);
  return result;
}

}  // namespace backtape
