// The ops of gather.h that write at indices.

#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/indices.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using namespace detail;

/// A copy of x in which each element that the index names is `combine(itself, the source's)`.
Tensor scattered(const Tensor& x, int64_t axis, const Tensor& index, const Tensor& source, const auto& combine) {
  const Tensor terms = row_major(source);
  Tensor result = row_major_copy(x);
  with_type(x.dtype(), [&]<class T>() {
    for_each_index(row_major(index), {index.shape(), axis}, x.shape()[axis],
                   [&combine, from = data<T>(terms), to = data<T>(result)](int64_t place, int64_t at) {
                     to[place] = static_cast<T>(combine(to[place], from[at]));
                   });
  });
  return result;
}

/// Adds or copies whole slices, or single elements.
struct Scatter {
  static constexpr kinds::Linear kind{"scatter", kSecond};
  int64_t axis;
  bool takes_slices;
  bool adds;

  Tensor run(const Tensor& x, const Tensor& index, const Tensor& source) const {
    if (takes_slices) {
      Tensor result = row_major_copy(x);
      return put_slices(result, axis, row_major(index), source, adds), result;
    }
    return adds ? scattered(x, axis, index, source, std::plus())
                : scattered(x, axis, index, source, [](auto /*old*/, auto value) { return value; });
  }
  void transpose(ReverseStep& step) const {
    const Tensor& g = step.grad();
    const Tensor index = step.input(1);
    const Shape source = takes_slices ? g.shape().with(axis, index.numel()) : index.shape();
    if (step.needs(2)) {
      Tensor taken = (takes_slices ? slices_at : elements_along)(g, axis, index);
      step.give(2, adds ? taken : only_of_last_writers(taken, index, g.shape()));
    }
    if (step.needs(0)) step.give(0, adds ? g : dispatch(*this, g, index, lazy_zeros(source, g.dtype())));
  }
  /// A value that a later one has overwritten gets no gradient.
  Tensor only_of_last_writers(const Tensor& taken, const Tensor& index, const Shape& whole) const {
    const Tensor turns = arange(taken.size(axis)).reshape(Shape::filled(whole.size(), 1).with(axis, taken.size(axis)));
    const Tensor places = takes_slices ? index.reshape(turns.shape()) : index;
    const Tensor none = lazy_zeros(takes_slices ? turns.shape().with(axis, whole[axis]) : whole, kInt64);
    const Tensor last = dispatch(Scatter{axis, false, false}, none, places, turns.expand(places.shape()));
    return where(elements_along(last, axis, places) == turns, taken, 0);
  }
  Tensor batch(const BatchStep& step) const {
    if (!takes_slices || step.is_mapped[1] == 0) {
      return dispatch(Scatter{axis + 1, takes_slices, adds}, step.mapped(0),
                      takes_slices ? step.inputs[1] : step.mapped(1), step.mapped(2));
    }
    const Tensor x = step.folded(0, axis);
    return step.unfolded(dispatch(*this, x, folded_indices(step, 1, x.size(axis) / step.size), step.folded(2, axis)),
                         axis);
  }
  auto attributes() const { return std::tie(axis, takes_slices, adds); }
};

/// Ties split the gradient evenly.
struct ScatterExtreme {
  static constexpr kinds::Other kind{"scatter_extreme", kInputs | kResult};
  int64_t axis;
  bool is_largest;

  Tensor run(const Tensor& x, const Tensor& index, const Tensor& source) const {
    return scattered(x, axis, index, source, [this](auto old, auto value) {
      return (is_largest ? old >= value : old <= value) || std::isnan(static_cast<double>(old)) ? old : value;
    });
  }
  void backward(ReverseStep& step) const {
    const Tensor index = step.input(1);
    const DType type = step.grad().dtype();
    const Tensor own_wins = (step.input(0) == step.value(0)).to(type);
    const Tensor wins = (step.input(2) == elements_along(step.value(0), axis, index)).to(type);
    const Tensor shares = step.grad() / dispatch(Scatter{axis, false, true}, own_wins, index, wins);
    if (step.needs(0)) step.give(0, own_wins * shares);
    if (step.needs(2)) step.give(2, wins * elements_along(shares, axis, index));
  }
  ScatterExtreme batched(int64_t /*size*/) const { return {axis + 1, is_largest}; }
  auto attributes() const { return std::tie(axis, is_largest); }
};

struct ScatterProduct {
  static constexpr kinds::Fused kind{"scatter_product"};
  static constexpr size_t kValueCount = 1;
  int64_t axis;

  Tensor run(const Tensor& x, const Tensor& index, const Tensor& source) const {
    return scattered(x, axis, index, source, [](auto a, auto b) {
      if constexpr (std::integral<decltype(a)>) {
        return static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b);
      } else {
        return a * b;
      }
    });
  }
  void backward(ReverseStep& step) const {
    const auto [x, index, source] = std::tuple(step.input(0), step.input(1), step.input(2));
    const Tensor products = run(ones_like(x), index, source);
    if (!all_finite(log(abs(products) - 1e-30)))
      return differentiate_composition(PrimitiveOf<ScatterProduct, 3>(*this), step);
    const Tensor slopes = step.grad() * products;
    step.give(2, elements_along(slopes * x, axis, index) / source);
    step.give(0, slopes);
  }
  /// With equal indices side by side, each factor takes in ever more of those before it, and the last has them all.
  Tensor composed(const Tensor& x, const Tensor& index, const Tensor& source) const {
    const auto [places, order] = sort(index, axis);
    Tensor products = elements_along(source, axis, order);
    for (int64_t gap = 1; gap < index.size(axis); gap *= 2) {
      const Tensor earlier =
          where(slice(places, axis, gap) == slice(places, axis, 0, -gap), slice(products, axis, 0, -gap), 1);
      products = cat({slice(products, axis, 0, gap), slice(products, axis, gap) * earlier}, axis);
    }
    return x * dispatch(Scatter{axis, false, false}, ones_like(x), places, products);
  }
  auto attributes() const { return std::tie(axis); }
};

void require_same_type(const Tensor& x, const Tensor& source) {
  require(x.dtype() == source.dtype(), "cannot put {} {} into {} {}", source.dtype(), source.shape(), x.dtype(),
          x.shape());
}

Tensor with_slices(const char* name, const Input& x, int64_t axis, const Tensor& index, const Tensor& source,
                   bool adds) {
  const OpScope scope(name, x.where);
  axis = wrap_axis(axis, x.shape());
  require(index.dim() <= 1 && source.shape() == x.shape().with(axis, index.numel()),
          "a source of shape {} and an index of {} do not fit axis {} of {}", source.shape(), index.shape(), axis,
          x.shape());
  require_same_type(x, source);
  return dispatch(Scatter{axis, true, adds}, x, checked_indices(index, x.shape()[axis]), source);
}

/// Calls `op(x, axis, index, source)` on the corners that the index covers.
Tensor with_elements(const char* name, const Input& x, int64_t axis, const Tensor& index, const Tensor& source,
                     const auto& op) {
  const OpScope scope(name, x.where);
  axis = wrap_axis(axis, x.shape());
  require_same_type(x, source);
  const Tensor part = corner(x, index, axis);
  const Tensor used = corner(source, index, -1);
  Tensor changed = op(part, axis, checked_indices(index, x.shape()[axis]), used);
  if (part.shape() == x.shape()) return changed;
  Tensor whole = x.clone();
  corner(whole, index, axis).copy_(changed);
  return whole;
}

/// What leaves a reduction unchanged.
Scalar identity_of(ScatterReduction reduction, DType type) {
  if (reduction != ScatterReduction::Amax && reduction != ScatterReduction::Amin)
    return reduction == ScatterReduction::Prod ? 1 : 0;
  const bool is_low = reduction == ScatterReduction::Amax;
  if (is_floating(type)) return is_low ? -INFINITY : INFINITY;
  return type == kInt64 ? (is_low ? INT64_MIN : INT64_MAX) : is_low ? 0 : 255;
}

}  // namespace

/// Each thread owns some of the target's slices and walks all the indices, so sums keep their order.
void detail::put_slices(const Tensor& target, int64_t axis, const Tensor& indices, const Tensor& source, bool adds) {
  const Tensor terms = row_major(source);
  const AroundAxis around(target.shape(), axis);
  const int64_t count = indices.numel();
  const int64_t* const index = data<int64_t>(indices);
  const kernels::MapKernel add = kernels::of(target.dtype()).binary[kernels::Binary::Add];
  with_type(target.dtype(), [&]<class T>() {
    T* const sums = data<T>(target);
    const T* const slices = data<T>(terms);
    parallel_for(around.outer * around.length, source.numel() / 2, [=](int64_t begin, int64_t end) {
      // An index serves a few planes at once, so that most addresses wait for no load.
      constexpr int64_t kBand = 8;
      const int64_t planes = ceil_div(end, around.length);
      for (int64_t band = begin / around.length; band < planes; band += kBand) {
        for (int64_t i = 0; i < count; ++i) {
          for (int64_t plane = band, place = index[i]; plane < std::min(band + kBand, planes); ++plane) {
            const int64_t slot = plane * around.length + place;
            if (slot < begin || slot >= end) continue;
            if (!adds) {
              around.inner == 1 ? void(sums[slot] = slices[plane * count + i])
                                : void(std::copy_n(slices + (plane * count + i) * around.inner, around.inner,
                                                   sums + slot * around.inner));
            } else if (around.inner == 1) {
              sums[slot] = static_cast<T>(sums[slot] + slices[plane * count + i]);
            } else {
              T* const to = sums + slot * around.inner;
              add(around.inner, to, std::array<const void*, 2>{to, slices + (plane * count + i) * around.inner}.data(),
                  0);
            }
          }
        }
      }
    });
  });
}

Tensor index_add(const Input& x, Axis axis, const Tensor& index, const Tensor& source) {
  return with_slices("index_add", x, axis, index, source, true);
}

Tensor index_copy(const Input& x, Axis axis, const Tensor& index, const Tensor& source) {
  return with_slices("index_copy", x, axis, index, source, false);
}

Tensor scatter(const Input& x, Axis axis, const Tensor& index, const Operand& source) {
  const OpScope scope("scatter", x.where);
  const Tensor values =
      source.tensor != nullptr ? *source.tensor : full({}, source.number, x.dtype()).expand(index.shape());
  return with_elements("scatter", x, axis, index, values, [](const Tensor& into, int64_t along, const auto&... rest) {
    return dispatch(Scatter{along, false, false}, into, rest...);
  });
}

Tensor scatter_add(const Input& x, Axis axis, const Tensor& index, const Tensor& source) {
  const OpScope scope("scatter_add", x.where);
  return scatter_reduce(x, axis, index, source, ScatterReduction::Sum);
}

Tensor scatter_reduce(const Input& x, Axis axis, const Tensor& index, const Tensor& source, ScatterReduction reduction,
                      ScatterOptions options) {
  using enum ScatterReduction;
  return with_elements(
      "scatter_reduce", x, axis, index, source,
      [&](const Tensor& into, int64_t along, const Tensor& places, const Tensor& values) {
        const auto constant = [&](Scalar value, DType type) { return full({}, value, type).expand(places.shape()); };
        const DType type = into.dtype();
        const Tensor start = options.include_self ? into
                                                  : dispatch(Scatter{along, false, false}, into, places,
                                                             constant(identity_of(reduction, type), type));
        if (reduction == Prod) return dispatch(ScatterProduct{along}, start, places, values);
        if (reduction == Amax || reduction == Amin)
          return dispatch(ScatterExtreme{along, reduction == Amax}, start, places, values);
        const Scatter add{along, false, true};
        Tensor totals = dispatch(add, start, places, values);
        if (reduction == Sum) return totals;
        const Tensor counts = dispatch(add, lazy_zeros(into.shape(), kInt64), places, constant(1, kInt64));
        const Tensor divisors = options.include_self ? counts + 1 : maximum(counts, 1);
        return is_floating(type) ? totals / divisors
                                 : floor((totals - totals % divisors).to(kFloat64) / divisors).to(type);
      });
}

Tensor bincount(const Input& x, const Tensor& weights, int64_t minlength) {
  const OpScope scope("bincount", x.where);
  require(x.dim() == 1 && minlength >= 0 && (!weights.defined() || weights.shape() == x.shape()),
          "takes a vector, weights of its shape, and a length that is not negative, not {}, {} and {}", x.shape(),
          weights.defined() ? weights.shape() : x.shape(), minlength);
  require(!is_floating(x.dtype()), "counts integers, and got {} {}", x.dtype(), x.shape());
  require_known_size(x, "use index_add");
  const Tensor terms = weights.defined() ? weights : ones({}, kInt64).expand(x.shape());
  const int64_t size = std::max(minlength, x.numel() == 0 ? 0 : std::min(amax(x).item<int64_t>(), INT64_MAX - 1) + 1);
  return index_add(lazy_zeros({size}, terms.dtype()), 0, x, terms);
}

}  // namespace backtape
