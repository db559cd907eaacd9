#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/promotion.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>

namespace backtape {
namespace {

using namespace detail;

template <class T>
bool is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

/// Calls `rank(row, indices)` on each contiguous row along an axis, to fill k indices.
Tensor rank_rows(const Tensor& x, int64_t axis, int64_t k, int64_t cycles_per_element, const auto& rank) {
  // Rows that `expand` repeats are ranked once, and of elements that it repeats the first k win.
  const int64_t length = x.strides()[axis] == 0 ? k : x.size(axis);
  const Shape order = order_with_last(x.dim(), axis);
  const Shape shape = compact(x).shape().with(axis, k);
  const Tensor rows = in_order(alias(x, shape.with(axis, length), x.strides()), order);
  Tensor indices = allocate(shape, strides_in_order(shape, order), kInt64);
  with_type(x.dtype(), [&]<class T>() {
    parallel_for(k == 0 ? 0 : indices.numel() / k, cycles_per_element * rows.numel(), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        rank(std::span<const T>(data<T>(rows) + row * length, static_cast<size_t>(length)),
             data<int64_t>(indices) + row * k);
      }
    });
  });
  const Shape whole = x.shape().with(axis, k);
  return shape == whole ? row_major(indices) : row_major_copy(indices.expand(whole));
}

/// Along one axis or, if `is_flat`, over all elements in row-major order.
struct ArgExtreme {
  kinds::Constant kind;
  kernels::Reduction reduction;
  int64_t axis;
  bool is_flat, keepdim;

  Tensor run(const Tensor& x) const {
    const Tensor distinct = compact(x);
    const Tensor values = is_flat ? distinct.flatten() : x;
    require(values.shape()[axis] > 0, "there are no elements along axis {} of {}", axis, x.shape());
    const auto reduce = kernels::of(x.dtype()).reduce_each_row[reduction];
    const Tensor indices = rank_rows(values, axis, 1, 2, [&]<class T>(std::span<const T> row, int64_t* index) {
      T best{};
      if (row.size() <= 4096) {
        reduce(1, std::ssize(row), row.data(), 0, &best);
      } else {  // threads can share one long row
        kernels::reduce(reduction, dtype_of<T>, 1, std::ssize(row), 1, std::as_bytes(row).data(),
                        reinterpret_cast<std::byte*>(&best));
      }
      *index = (is_nan(best) ? std::ranges::find_if(row, is_nan<T>) : std::ranges::find(row, best)) - row.begin();
    });
    if (is_flat) {
      int64_t& index = *data<int64_t>(indices);
      index = offset_of(index, distinct.shape(), contiguous_strides(x.shape()));
    }
    const Shape kept = is_flat ? Shape::filled(x.dim(), 1) : indices.shape();
    const Shape shape = keepdim ? kept : indices.shape().without(axis);
    return alias(indices, shape, contiguous_strides(shape));
  }
  Tensor batch(const BatchStep& step) const {
    const Tensor& x = step.inputs[0];
    if (!is_flat) return dispatch(ArgExtreme{kind, reduction, axis + 1, false, keepdim}, x);
    const Tensor rows = x.reshape({step.size, x.numel() / step.size});
    return dispatch(ArgExtreme{kind, reduction, 1, false, false}, rows)
        .reshape(Shape::filled(keepdim ? x.dim() : 1, 1).with(0, step.size));
  }
  auto attributes() const { return std::tie(axis, is_flat, keepdim); }
};

Tensor arg_extreme(const char* name, kernels::Reduction reduction, const Input& x, std::optional<Axis> named,
                   bool keepdim) {
  const OpScope scope(name, x.where);
  const bool is_flat = !named || x.dim() == 0;
  const int64_t axis = wrap_axis(named.value_or(0), is_flat ? Shape(x.numel()) : x.shape());
  return dispatch(ArgExtreme{name, reduction, axis, is_flat, keepdim}, x);
}

/// Gives the indices alone.
struct TopK {
  static constexpr kinds::Constant kind{"topk"};
  int64_t axis, k;
  bool largest;

  Tensor run(const Tensor& x) const {
    return rank_rows(x, axis, k, 20, [&]<class T>(std::span<const T> row, int64_t* best) {
      using Item = std::pair<T, int64_t>;
      const auto above = [](T a, T b) { return a > b || (is_nan(a) && !is_nan(b)); };
      const auto before = [&](const Item& a, const Item& b) -> bool {
        if (above(a.first, b.first)) return largest;
        return above(b.first, a.first) ? !largest : a.second < b.second;
      };
      // Collect about 2k candidates, then keep the best k. The worst of those is a threshold for later elements.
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
      if (std::ranges::any_of(items, is_nan<T>, &Item::first)) {
        std::ranges::sort(items, before);
      } else {
        std::ranges::sort(items, [is_descending = largest](const Item& a, const Item& b) {
          return a.first == b.first ? a.second < b.second : (a.first > b.first) == is_descending;
        });
      }
      for (int64_t i = 0; i < k; ++i) best[i] = items[i].second;
    });
  }
  TopK batched(int64_t /*size*/) const { return {axis + 1, k, largest}; }
  auto attributes() const { return std::tie(axis, k, largest); }
};

/// The index of the lower of the middle elements, or of the first NaN.
struct Median {
  static constexpr kinds::Constant kind{"median"};
  int64_t axis;

  Tensor run(const Tensor& x) const {
    return rank_rows(x, axis, 1, 20, [&]<class T>(std::span<const T> row, int64_t* index) {
      auto found = std::ranges::find_if(row, is_nan<T>);
      if (found == row.end()) {
        pool::Vector<std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>> values(row.begin(), row.end());
        const auto middle = values.begin() + (std::ssize(row) - 1) / 2;
        std::ranges::nth_element(values, middle);
        found = std::ranges::find(row, static_cast<T>(*middle));
      }
      *index = found - row.begin();
    });
  }
  Median batched(int64_t /*size*/) const { return {axis + 1}; }
  auto attributes() const { return std::tie(axis); }
};

/// Takes one sorted row, or one for each row of values.
struct SearchSorted {
  static constexpr kinds::Constant kind{"searchsorted"};
  bool right;

  Tensor run(const Tensor& sorted, const Tensor& values) const {
    const auto [rows, keys] = std::pair(row_major(sorted), row_major(values));
    Tensor result = allocate(keys.shape(), kInt64);
    const int64_t length = rows.size(-1);
    with_type(rows.dtype(), [&]<class T>() {
      parallel_for(keys.numel(), 30 * keys.numel(), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin, each = rows.dim() == 1 ? 0 : keys.size(-1); i < end; ++i) {
          const T* const row = data<T>(rows) + (each == 0 ? 0 : i / each * length);
          const T key = data<T>(keys)[i];
          // NaN lies after everything, as in `sort`.
          const auto lies_before = [&](T element) {
            return is_nan(key) ? right || !is_nan(element) : right ? element <= key : element < key;
          };
          // Halving by arithmetic spares a branch that cannot be predicted.
          int64_t first = 0;
          for (int64_t count = length; count > 1; count -= count / 2)
            first += count / 2 * static_cast<int>(lies_before(row[first + count / 2 - 1]));
          data<int64_t>(result)[i] = first + static_cast<int>(length > 0 && lies_before(row[first]));
        }
      });
    });
    return result;
  }
  Tensor batch(const BatchStep& step) const {
    if (step.is_mapped[0] == 0 && step.example_rank(0) == 1) return dispatch(*this, step.inputs[0], step.inputs[1]);
    const Tensor values = step.mapped(1);
    const Shape rows = step.example_rank(0) == 1 ? Shape(step.size, values.numel() / step.size) : values.shape();
    return dispatch(*this, step.mapped(0), values.reshape(rows)).reshape(values.shape());
  }
  auto attributes() const { return std::tie(right); }
};

ValuesAndIndices picked(const Tensor& x, int64_t axis, const Tensor& indices, bool keepdim) {
  const Tensor values = gather(x, axis, indices);
  if (keepdim) return {values, indices};
  return {values.squeeze(axis), indices.squeeze(axis)};
}

}  // namespace

Tensor argmax(const Input& x, std::optional<Axis> axis, Flag keepdim) {
  return arg_extreme("argmax", kernels::Reduction::Max, x, axis, keepdim);
}

Tensor argmin(const Input& x, std::optional<Axis> axis, Flag keepdim) {
  return arg_extreme("argmin", kernels::Reduction::Min, x, axis, keepdim);
}

ValuesAndIndices max(const Input& x, Axis axis, Flag keepdim) {
  const OpScope scope("max", x.where);
  return picked(x, axis, argmax(x, axis, true), keepdim);
}

ValuesAndIndices min(const Input& x, Axis axis, Flag keepdim) {
  const OpScope scope("min", x.where);
  return picked(x, axis, argmin(x, axis, true), keepdim);
}

Tensor max(const Input& x) { return amax(x); }
Tensor min(const Input& x) { return amin(x); }

ValuesAndIndices median(const Input& x, Axis axis, Flag keepdim) {
  const OpScope scope("median", x.where);
  axis = wrap_axis(axis, x.shape());
  require(x.size(axis) > 0, "there are no elements along axis {} of {}", axis, x.shape());
  return picked(x, axis, dispatch(Median{axis}, x), keepdim);
}

Tensor median(const Input& x) {
  const OpScope scope("median", x.where);
  return median(x.flatten(), 0).values;
}

Tensor argsort(const Input& x, Axis axis, Flag descending) {
  const OpScope scope("argsort", x.where);
  axis = wrap_axis(axis, x.shape());
  return dispatch(TopK{axis, x.size(axis), descending}, x);
}

Tensor searchsorted(const Input& sorted, const Operand& values, SearchOptions options) {
  const OpScope scope("searchsorted", sorted.where);
  const DType type = result_type(sorted, values);
  const Promoted keys(values, type);
  require(sorted.dim() == 1 || (sorted.dim() > 1 && (*keys).dim() == sorted.dim() &&
                                sorted.shape().without(-1) == (*keys).shape().without(-1)),
          "sorted rows of shape {} do not fit values of {}", sorted.shape(), (*keys).shape());
  return dispatch(SearchSorted{options.right}, sorted.to(type), *keys);
}

ValuesAndIndices topk(const Input& x, int64_t k, Axis axis, Flag largest) {
  const OpScope scope("topk", x.where);
  axis = wrap_axis(axis, x.shape());
  require(k >= 0 && k <= x.shape()[axis], "cannot take {} elements along axis {} of {}", k, axis, x.shape());
  return picked(x, axis, dispatch(TopK{axis, k, largest}, x), true);
}

ValuesAndIndices sort(const Input& x, Axis axis, Flag descending) {
  const OpScope scope("sort", x.where);
  return topk(x, x.size(axis), axis, descending);
}

}  // namespace backtape
