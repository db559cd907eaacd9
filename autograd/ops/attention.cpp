#include <backtape/autograd/cpu/product.h>
#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using namespace detail;
using kernels::Block;

/// The op's inputs, with the same leading axes. The bias is added to the scores, and may be undefined.
struct Operands {
  Tensor query, key, value, bias;
  double scale;
  bool causal;
  Tensor weights{};  // room to keep them for backward, or undefined

  int64_t queries() const { return query.size(-2); }
  int64_t keys() const { return key.size(-2); }
};

/// One head at a time, a band of queries at a time, so that its weights never leave the cache.
/// Backward computes them again, unless they were kept.
template <class T>
class Head {
 public:
  explicit Head(const Operands& all)
      : all_(all),
        width_(all.query.size(-1)),
        value_width_(all.value.size(-1)),
        band_(all.causal && all.queries() <= 256 ? 16 : 48),
        scratch_((2 * band_ + width_ + value_width_) * all.keys() * int64_t{sizeof(T)}),
        weights_(static_cast<T*>(scratch_.data())),
        slopes_(weights_ + band_ * all.keys()),
        transposed_keys_(slopes_ + band_ * all.keys()),
        transposed_values_(transposed_keys_ + width_ * all.keys()) {}

  void forward(int64_t head, const Tensor& result) {
    for_each_band(head, true, [&](int64_t first, int64_t rows, int64_t seen) {
      kernels_.multiply({.m = rows,
                         .n = value_width_,
                         .k = seen,
                         .a = {weights_, seen},
                         .b = rows_of(all_.value, head),
                         .c = rows_of(result, head, first)});
    });
  }

  /// The keys' and values' gradients start as zeros.
  void backward(int64_t head, const Tensor& grad, const std::array<Tensor, 3>& out) {
    kernels_.copy(value_width_, all_.keys(), {transposed_values_, all_.keys()}, rows_of(all_.value, head).transposed());
    for_each_band(head, !all_.weights.defined(), [&](int64_t first, int64_t rows, int64_t seen) {
      const Block upstream = rows_of(grad, head, first);
      kernels_.multiply({.m = seen,
                         .n = value_width_,
                         .k = rows,
                         .a = {weights_, 1, seen},
                         .b = upstream,
                         .c = rows_of(out[2], head),
                         .accumulates = true});
      kernels_.multiply({.m = rows,
                         .n = seen,
                         .k = value_width_,
                         .a = upstream,
                         .b = {transposed_values_, all_.keys()},
                         .c = {slopes_, seen}});
      kernels_.softmax_gradient(rows, seen, slopes_, weights_, slopes_, false);
      scale(slopes_, rows * seen);
      kernels_.multiply({.m = rows,
                         .n = width_,
                         .k = seen,
                         .a = {slopes_, seen},
                         .b = rows_of(all_.key, head),
                         .c = rows_of(out[0], head, first)});
      kernels_.multiply({.m = seen,
                         .n = width_,
                         .k = rows,
                         .a = {slopes_, 1, seen},
                         .b = rows_of(all_.query, head, first),
                         .c = rows_of(out[1], head),
                         .accumulates = true});
    });
  }

 private:
  static Block rows_of(const Tensor& x, int64_t head, int64_t first = 0) {
    const int64_t row_stride = x.strides()[x.dim() - 2];
    const int64_t offset = offset_of(head, x.shape().part(0, x.dim() - 2), x.strides()) + first * row_stride;
    return {data<T>(x) + offset, row_stride, x.strides().back()};
  }

  void scale(T* values, int64_t count) const {
    const void* const in = values;
    kernels_.scale_to[dtype_of<T>](count, values, &in, all_.scale);
  }

  /// Calls `body(first query, queries, keys that they see)` with their weights ready.
  void for_each_band(int64_t head, bool computes_weights, const auto& body) {
    if (computes_weights) {
      kernels_.copy(width_, all_.keys(), {transposed_keys_, all_.keys()}, rows_of(all_.key, head).transposed());
      scale(transposed_keys_, width_ * all_.keys());
    }
    for (int64_t first = 0; first < all_.queries(); first += band_) {
      const int64_t rows = std::min(band_, all_.queries() - first);
      const int64_t seen = all_.causal ? std::min(all_.keys(), first + rows) : all_.keys();
      if (all_.weights.defined()) weights_ = static_cast<T*>(rows_of(all_.weights, head, first).data);
      if (computes_weights) compute_weights(head, first, rows, seen);
      body(first, rows, seen);
    }
  }

  void compute_weights(int64_t head, int64_t first, int64_t rows, int64_t seen) const {
    if (all_.bias.defined()) kernels_.copy(rows, seen, {weights_, seen}, rows_of(all_.bias, head, first));
    kernels_.multiply({.m = rows,
                       .n = seen,
                       .k = width_,
                       .a = rows_of(all_.query, head, first),
                       .b = {transposed_keys_, all_.keys()},
                       .c = {weights_, seen},
                       .accumulates = all_.bias.defined()});
    std::uint64_t fully_masked = 0;  // a bit for each row
    for (int64_t r = 0; r < rows; ++r) {
      T* const row = weights_ + r * seen;
      if (all_.causal) std::fill(row + std::min(first + r + 1, seen), row + seen, -INFINITY);
      fully_masked |= std::uint64_t{std::all_of(row, row + seen, [](T score) { return score == -INFINITY; })} << r;
    }
    kernels_.softmax(rows, seen, weights_, weights_, false);
    for (int64_t r = 0; fully_masked >> r != 0; ++r) {
      if ((fully_masked >> r & 1) != 0) std::fill_n(weights_ + r * seen, seen, 0);
    }
  }

  const Operands& all_;
  const kernels::Kernels& kernels_ = kernels::of(dtype_of<T>);
  int64_t width_;
  int64_t value_width_;
  int64_t band_;
  kernels::Scratch scratch_;
  T* weights_;
  T* slopes_;
  T* transposed_keys_;
  T* transposed_values_;
};

/// Calls `body(head object, its number)` for each head.
void for_each_head(const Operands& all, const auto& body) {
  const int64_t heads = all.query.shape().part(0, all.query.dim() - 2).numel();
  const int64_t cycles =
      heads * 2 * kernels::product_cycles(all.query.dtype(), all.queries(), all.keys(), all.query.size(-1));
  parallel_for(heads, cycles, [&](int64_t begin, int64_t end) {
    const auto run = [&](auto head) {
      for (int64_t i = begin; i < end; ++i) body(head, i);
    };
    all.query.dtype() == kFloat32 ? run(Head<float>(all)) : run(Head<double>(all));
  });
}

/// Laid out as `model` is, but with adjacent columns; so heads that were split off merge again for free.
Tensor allocate_after(const Tensor& model, int64_t columns) {
  const Shape leading = model.shape().part(0, model.dim() - 1);
  const Shape order = memory_order(leading, model.strides()).inserted(leading.size(), leading.size());
  const Shape shape = leading.inserted(leading.size(), columns);
  return allocate(shape, strides_in_order(shape, order), model.dtype());
}

/// The residual is the weights of a short sequence, which take a few times the query's memory at most.
struct Attention {
  static constexpr kinds::Fused kind{"scaled_dot_product_attention"};
  static constexpr size_t kValueCount = 2;
  double scale;
  bool causal;
  bool is_differentiated;

  std::array<Tensor, 2> run(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias) const {
    Operands all{query, key, value, bias, scale, causal};
    if (is_differentiated && all.keys() <= 8 * query.size(-1))
      all.weights = allocate(query.shape().with(-1, all.keys()), query.dtype());
    Tensor result = allocate_after(query, value.size(-1));
    for_each_head(all, [&](auto& head, int64_t i) { head.forward(i, result); });
    return {std::move(result), all.weights};
  }
  void backward(ReverseStep& step) const {
    if (step.needs(3)) return differentiate_composition(PrimitiveOf<Attention, 4>(*this), step);
    const Operands all{step.input(0), step.input(1), step.input(2), step.input(3), scale, causal, step.value(1)};
    const auto like = [](const Tensor& x) { return allocate_after(x, x.size(-1)); };
    std::array<Tensor, 3> out = {like(all.query), like(all.key).zero_(), like(all.value).zero_()};
    for_each_head(all, [&, &upstream = step.grad()](auto& head, int64_t i) { head.backward(i, upstream, out); });
    for (size_t i = 0; i < out.size(); ++i) step.give(i, std::move(out[i]));
  }
  Tensor composed(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias,
                  double dropout_p = 0) const {
    Tensor scores = matmul(query, key.mT()) * scale;
    if (bias.defined()) scores = scores + bias;
    if (causal) scores = masked_fill(scores, arange(key.size(-2)) > arange(query.size(-2)).unsqueeze(1), -INFINITY);
    const Tensor fully_masked = all(scores == -INFINITY, -1, true);
    return matmul(dropout(where(fully_masked, 0, softmax(where(fully_masked, 0, scores), -1)), dropout_p), value);
  }
  Values batch(const BatchStep& step) const {
    return {dispatch(*this, step.mapped(0), step.mapped(1), step.mapped(2), step.mapped(3))};
  }
  auto attributes() const { return std::tie(scale, causal); }
};

/// The heads of each group get an axis of their own, along which the keys and values broadcast.
Tensor attend_in_groups(const Tensor& query, const Tensor& key, const Tensor& value, AttentionOptions options) {
  require(std::min({query.dim(), key.dim(), value.dim()}) >= 3 && key.size(-3) > 0 && value.size(-3) > 0 &&
              query.size(-3) % key.size(-3) == 0 && query.size(-3) % value.size(-3) == 0,
          "the heads of a query of shape {} do not form groups for a key of {} and a value of {}", query.shape(),
          key.shape(), value.shape());
  if (key.size(-3) != value.size(-3)) {
    const auto for_each_head = [&](const Tensor& x) { return repeat_interleave(x, query.size(-3) / x.size(-3), -3); };
    return attend_in_groups(query, for_each_head(key), for_each_head(value), options);
  }
  const Shape groups = {key.size(-3), query.size(-3) / key.size(-3)};
  Tensor& mask = options.attn_mask;
  if (mask.defined() && mask.dim() >= 3) mask = mask.size(-3) == 1 ? mask.unsqueeze(-3) : mask.unflatten(-3, groups);
  options.enable_gqa = false;
  return scaled_dot_product_attention(query.unflatten(-3, groups), key.unsqueeze(-3), value.unsqueeze(-3), options)
      .flatten(-4, -3);
}

}  // namespace

Tensor scaled_dot_product_attention(const Input& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  const OpScope scope("scaled_dot_product_attention", query.where);
  require(std::min({query.dim(), key.dim(), value.dim()}) >= 2 && query.size(-1) == key.size(-1) &&
              key.size(-2) == value.size(-2),
          "a query of shape {}, a key of {} and a value of {} do not fit", query.shape(), key.shape(), value.shape());
  if (options.enable_gqa) return attend_in_groups(query, key, value, options);
  require_same_floating(query, key);
  require_same_floating(query, value);
  const auto leading = [](const Tensor& x) { return x.shape().part(0, x.dim() - 2); };
  const Shape heads = broadcast_shapes(broadcast_shapes(leading(query), leading(key)), leading(value));
  const auto for_heads = [&](const Tensor& x, int64_t rows, int64_t columns) {
    const Shape shape = heads.inserted(heads.size(), rows).inserted(heads.size() + 1, columns);
    return shape == x.shape() ? x : x.expand(shape);
  };
  const auto whole = [&](const Tensor& x) { return for_heads(x, x.size(-2), x.size(-1)); };
  Tensor bias;
  if (const Tensor& mask = options.attn_mask; mask.defined()) {
    require(mask.dtype() == kBool || is_floating(mask.dtype()), "the {} mask must be bool or float, not {}",
            mask.shape(), mask.dtype());
    const Tensor distinct = unexpanded(mask);
    bias = (mask.dtype() == kBool ? where(distinct, 0.0, -INFINITY) : distinct).to(query.dtype());
    bias = for_heads(bias.shape() == mask.shape() ? bias : bias.expand(mask.shape()), query.size(-2), key.size(-2));
  }
  const Attention op{options.scale.value_or(1 / std::sqrt(query.size(-1))), options.is_causal,
                     is_differentiated(query) || is_differentiated(key) || is_differentiated(value)};
  // The kernels have no dropout, and give the bias no gradient.
  const bool is_empty = heads.numel() == 0 || query.numel() == 0 || value.numel() == 0;
  if (options.dropout_p != 0 || (is_grad_enabled() && needs_gradient(bias)) || is_empty) {
    return op.composed(whole(query), whole(key), whole(value), bias, options.dropout_p);
  }
  return dispatch(op, whole(query), whole(key), whole(value), bias);
}

}  // namespace backtape
