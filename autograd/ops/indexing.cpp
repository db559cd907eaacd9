#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/changes.h>
#include <backtape/autograd/ops/indices.h>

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

/// Applies the items that are no tensors, and lists the others.
template <class Item>
Tensor view_of(const Tensor& x, std::span<const Item> indices, pool::Vector<Pick>& picks) {
  int64_t spare_axes = x.dim();
  for (const Index& index : indices) spare_axes -= axes_taken_by(index);
  require(spare_axes >= 0, "too many indices for the shape {}", x.shape());

  Tensor result = x;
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
  return result;
}

void update_indexed(const char* name, Tensor (*compute)(const Operand&, const Operand&), Indexed& part,
                    const Operand& value) {
  const OpScope scope(name, value.where);
  const Tensor result = compute(part, value);
  require_holdable(part, result.dtype());
  std::move(part) = result;
}

}  // namespace

Tensor Tensor::operator[](const ViewIndex& index) const& { return operator[](std::initializer_list<ViewIndex>{index}); }
Tensor Tensor::operator[](const ViewIndex& index) && {
  return std::move(*this)[std::initializer_list<ViewIndex>{index}];
}

Tensor Tensor::operator[](std::initializer_list<ViewIndex> indices) && {
  const Tensor last_handle = std::move(*this);
  return last_handle[indices];
}

Tensor Tensor::operator[](std::initializer_list<ViewIndex> indices) const& {
  const OpScope scope("index", indices.size() > 0 ? indices.begin()->where : Location());
  pool::Vector<Pick> none;
  return view_of<ViewIndex>(*this, indices, none);
}

/// The picked axes give way to the indices' broadcast shape: in place if they are adjacent, else in front.
Indexed::Indexed(const Tensor& x, std::span<const Index> indices) {
  const OpScope scope("index", indices.empty() ? Location() : indices[0].where);
  pool::Vector<Pick> picks;
  Tensor viewed = view_of(x, indices, picks);
  if (picks.empty()) {
    Tensor::operator=(std::move(viewed));
    return;
  }
  axes_ = std::ssize(picks);
  first_axis_ = picks.back().axis - picks.front().axis + 1 == axes_ ? picks.front().axis : 0;
  Shape order;
  for (int64_t axis = 0; axis < viewed.dim(); ++axis) {
    if (std::ranges::find(picks, axis, &Pick::axis) == picks.end()) order.push_back(axis);
  }
  // Taken in memory order, the picked axes merge without a copy.
  std::ranges::sort(picks, std::greater(),
                    [&](const Pick& pick) { return std::pair(viewed.strides()[pick.axis], -pick.axis); });
  for (int64_t i = 0; i < axes_; ++i) {
    order = order.inserted(first_axis_ + i, picks[i].axis);
    places_ = i == 0 ? picks[i].index : places_ * viewed.shape()[picks[i].axis] + picks[i].index;
  }
  target_ = std::ranges::is_sorted(order) ? viewed : viewed.permute(order);
  const Tensor rows = slices_at(target_.flatten(first_axis_, first_axis_ + axes_ - 1), first_axis_, places_.flatten());
  Tensor::operator=(rows.unflatten(first_axis_, places_.shape()));
  impl().storage->is_indexed_copy = true;
  if (places_.dim() == 0) stand_in_for_view(*this, x);
}

void Indexed::operator=(const Operand& values) && {  // NOLINT(misc-unconventional-assign-operator)
  if (!target_.defined()) return static_cast<Tensor&&>(*this) = values;
  const OpScope scope("assignment", values.where);
  require_view(target_);
  Tensor given = values.tensor != nullptr ? values.tensor->to(dtype()) : full({}, values.number, dtype());
  while (given.dim() > dim() && given.size(0) == 1) given = given.squeeze(0);
  const Tensor merged = target_.flatten(first_axis_, first_axis_ + axes_ - 1);
  const Tensor source = given.expand(shape()).reshape(merged.shape().with(first_axis_, places_.numel()));
  if (is_transforming() || is_followed(target_, source) || !target_.is_contiguous()) {
    target_.copy_(merged.index_copy(first_axis_, places_.flatten(), source).reshape(target_.shape()));
    return;
  }
  // In place, it takes no longer than the part is large.
  begin_change(target_);
  put_slices(merged, first_axis_, row_major(safe_from(merged, places_.flatten())), safe_from(merged, source), false);
}

void operator+=(Indexed&& part, const Operand& value) { update_indexed("+=", add, part, value); }
void operator-=(Indexed&& part, const Operand& value) { update_indexed("-=", sub, part, value); }
void operator*=(Indexed&& part, const Operand& value) { update_indexed("*=", mul, part, value); }
void operator/=(Indexed&& part, const Operand& value) { update_indexed("/=", div, part, value); }

}  // namespace backtape
