#include <backtape/autograd/ops.h>
#include <backtape/nn/init.h>
#include <backtape/nn/modules/attention.h>

#include <cmath>

namespace backtape::nn {

MultiheadAttention::MultiheadAttention(int64_t width, int64_t heads, MultiheadOptions options)
    : Layer(width, heads, options),
      in_proj_weight(add_parameter("in_proj_weight", default_weight({3 * width, width}, width))),
      in_proj_bias(add_parameter("in_proj_bias", options.bias ? zeros({3 * width}) : Tensor())),
      out_proj(add("out_proj", Linear(width, width, {.bias = options.bias}))),
      heads_(heads),
      options_(options) {
  require(heads > 0 && width % heads == 0, "MultiheadAttention: a width of {} does not split into {} heads", width,
          heads);
  init::xavier_uniform_(in_proj_weight);
  if (options.bias) init::zeros_(out_proj.bias);
}

Tensor MultiheadAttention::added_scores(const AttentionMasks& masks, int64_t batch, int64_t queries,
                                        int64_t keys) const {
  const auto added = [](const Tensor& mask) {
    require(mask.dtype() == kBool || is_floating(mask.dtype()), "the {} mask must be bool or float, not {}",
            mask.shape(), mask.dtype());
    return mask.dtype() == kBool ? where(unexpanded(mask), -INFINITY, 0.0) : unexpanded(mask);
  };
  Tensor scores;
  if (const Tensor& mask = masks.attn_mask; mask.defined()) {
    const Shape each_head = {batch * heads_, queries, keys};
    require(mask.shape() == each_head || mask.shape() == each_head.without(0),
            "attn_mask has the shape {}, not {} or {}", mask.shape(), each_head.without(0), each_head);
    scores = added(mask.dim() == 3 ? mask.reshape({batch, heads_, queries, keys}) : mask);
  }
  const Tensor& mask = masks.key_padding_mask;
  if (!mask.defined()) return scores;
  require(mask.shape() == Shape(batch, keys) || (batch == 1 && mask.shape() == Shape(keys)),
          "key_padding_mask has the shape {}, not {}", mask.shape(), Shape(batch, keys));
  const Tensor padding = added(mask.reshape({batch, 1, 1, keys}));
  return scores.defined() ? scores + padding : padding;
}

Tensor MultiheadAttention::forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const AttentionMasks& masks) {
  const OpScope scope("multi_head_attention", {});
  require((query.dim() == 2 || query.dim() == 3) && key.dim() == query.dim() && key.shape() == value.shape(),
          "a query of shape {}, a key of {} and a value of {} do not fit", query.shape(), key.shape(), value.shape());
  const int64_t width = in_proj_weight.size(1);
  std::array<Tensor, 3> projected = {query, key, value};
  if (query.id() == key.id() && query.id() == value.id()) {
    chunk_into(projected, linear(query, in_proj_weight, in_proj_bias), -1);
  } else {
    for (int64_t i = 0; i < 3; ++i) {
      const Slice part(i * width, (i + 1) * width);
      projected[i] = linear(projected[i], in_proj_weight[part], options_.bias ? in_proj_bias[part] : Tensor());
    }
  }
  // To [batch, heads, length, width / heads], and back.
  const bool batch_first = options_.batch_first || query.dim() == 2;
  for (Tensor& x : projected) {
    x = x.reshape({query.dim() == 2 ? 1 : x.size(0), x.size(-2), heads_, width / heads_});
    x = x.permute(batch_first ? Shape(0, 2, 1, 3) : Shape(1, 2, 0, 3));
  }
  require(projected[0].size(0) == projected[1].size(0), "the batches of {} and {} differ; is batch_first right?",
          query.shape(), key.shape());
  const Tensor mixed = scaled_dot_product_attention(
      projected[0], projected[1], projected[2],
      {added_scores(masks, projected[0].size(0), projected[0].size(2), projected[1].size(2)),
       is_training() ? options_.dropout : 0, masks.is_causal});
  return out_proj(mixed.permute(batch_first ? Shape(0, 2, 1, 3) : Shape(2, 0, 1, 3)).reshape(query.shape()));
}

}  // namespace backtape::nn
