#include <backtape/autograd/kernels/pool.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>

namespace backtape {
namespace {

template <class T>
bool is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

/// Calls `rank(row, indices)` on each contiguous row along an axis, to fill k indices.
Tensor rank_rows(const Tensor& x, int64_t axis, int64_t k, int64_t cycles_per_element, const auto& rank) {
  const Shape order = detail::order_with_last(x.dim(), axis);
  const Tensor rows = detail::in_order(x, order);
  const Shape shape = x.shape().with(axis, k);
  Tensor indices = detail::allocate(shape, detail::strides_in_order(shape, order), kInt64);
  const int64_t length = x.shape()[axis];
  with_type(x.dtype(), [&]<class T>() {
    kernels::parallel_for(
        k == 0 ? 0 : indices.numel() / k, cycles_per_element * x.numel(), [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            rank(std::span<const T>(detail::data<T>(rows) + row * length, static_cast<size_t>(length)),
                 detail::data<int64_t>(indices) + row * k);
          }
        });
  });
  return detail::row_major(indices);
}

Tensor arg_extreme(const char* name, kernels::Reduction reduction, const Input& x, std::optional<int64_t> named,
                   bool keepdim) {
  const OpScope scope(name, x.where);
  const Tensor values = named && x.dim() > 0 ? x.detach() : x.detach().flatten();
  const int64_t axis = detail::wrap_axis(named.value_or(0), values.shape());
  require(values.shape()[axis] > 0, "there are no elements along axis {} of {}", axis, x.shape());
  const auto reduce = kernels::of(x.dtype()).reduce_each_row[reduction];
  const Tensor indices = rank_rows(values, axis, 1, 2, [&]<class T>(std::span<const T> row, int64_t* index) {
    T best{};
    reduce(1, std::ssize(row), row.data(), 0, &best);
    *index = (is_nan(best) ? std::ranges::find_if(row, is_nan<T>) : std::ranges::find(row, best)) - row.begin();
  });
  const Shape kept = named && x.dim() > 0 ? indices.shape() : Shape::filled(x.dim(), 1);
  const Shape shape = keepdim ? kept : indices.shape().without(axis);
  return detail::alias(indices, shape, detail::contiguous_strides(shape));
}

ValuesAndIndices picked(const Tensor& x, int64_t axis, const Tensor& indices, bool keepdim) {
  const Tensor values = gather(x, axis, indices);
  if (keepdim) return {values, indices};
  return {values.squeeze(axis), indices.squeeze(axis)};
}

}  // namespace

Tensor argmax(const Input& x, std::optional<int64_t> axis, bool keepdim) {
  return arg_extreme("argmax", kernels::Reduction::Max, x, axis, keepdim);
}

Tensor argmin(const Input& x, std::optional<int64_t> axis, bool keepdim) {
  return arg_extreme("argmin", kernels::Reduction::Min, x, axis, keepdim);
}

ValuesAndIndices max(const Input& x, int64_t axis, bool keepdim) {
  const OpScope scope("max", x.where);
  return picked(x, axis, argmax(x, axis, true), keepdim);
}

ValuesAndIndices min(const Input& x, int64_t axis, bool keepdim) {
  const OpScope scope("min", x.where);
  return picked(x, axis, argmin(x, axis, true), keepdim);
}

ValuesAndIndices topk(const Input& x, int64_t k, int64_t axis, bool largest) {
  const OpScope scope("topk", x.where);
  axis = detail::wrap_axis(axis, x.shape());
  require(k >= 0 && k <= x.shape()[axis], "cannot take {} elements along axis {} of {}", k, axis, x.shape());
  const Tensor indices = rank_rows(x, axis, k, 20, [&]<class T>(std::span<const T> row, int64_t* best) {
    using Item = std::pair<T, int64_t>;
    const auto above = [](T a, T b) { return a > b || (is_nan(a) && !is_nan(b)); };
    const auto before = [&](const Item& a, const Item& b) {
      if (above(a.first, b.first)) return largest;
      return above(b.first, a.first) ? !largest : a.second < b.second;
    };
    // Candidates gather until there are twice too many; then the worse half goes, and sets the bar.
    pool::Vector<Item> items;
    const int64_t capacity = std::min(std::ssize(row), 2 * k + 16);
    items.reserve(static_cast<size_t>(capacity));
    bool has_bar = false;
    for (int64_t i = 0; i < std::ssize(row); ++i) {
      if (has_bar && !(largest ? above(row[i], items[k - 1].first) : above(items[k - 1].first, row[i]))) continue;
      items.emplace_back(row[i], i);
      if (std::ssize(items) < capacity || capacity == k) continue;
      std::ranges::nth_element(items, items.begin() + (k - 1), before);
      items.resize(static_cast<size_t>(k));
      has_bar = true;
    }
    std::ranges::sort(items, before);
    for (int64_t i = 0; i < k; ++i) best[i] = items[i].second;
  });
  return picked(x, axis, indices, true);
}

ValuesAndIndices sort(const Input& x, int64_t axis, bool descending) {
  const OpScope scope("sort", x.where);
  return topk(x, x.size(axis), axis, descending);
}

}  // namespace backtape
