#include <backtape/autograd/ops.h>
#include <backtape/nn/modules/transformer.h>

namespace backtape::nn {
namespace {

MultiheadAttention attention_for(int64_t width, int64_t heads, const TransformerOptions& options) {
  return {width, heads, {options.dropout, options.bias, options.batch_first}};
}

LayerNorm norm_for(int64_t width, const TransformerOptions& options) {
  return LayerNorm(width, {.eps = options.layer_norm_eps, .bias = options.bias});
}

/// One pass through a layer, branch by branch.
struct Branches {
  const TransformerOptions& options;
  bool training;
  Tensor x;
  Location where;  // of the layer's caller, whom errors in its parts name too

  void add(LayerNorm& norm, const auto& branch) {
    x = x + dropout(branch(Input(options.norm_first ? norm({x, where}) : x, where)), options.dropout, training);
    if (!options.norm_first) x = norm({x, where});
  }
  void add_feed_forward(LayerNorm& norm, Linear& first, Linear& second) {
    add(norm, [&](const Input& h) {
      return second({dropout(options.activation(first(h)), options.dropout, training), where});
    });
  }
};

}  // namespace

TransformerEncoderLayer::TransformerEncoderLayer(int64_t width, int64_t heads, const TransformerOptions& options)
    : Layer(width, heads, options),
      self_attn(add("self_attn", attention_for(width, heads, options))),
      linear1(add("linear1", Linear(width, options.dim_feedforward, {options.bias}))),
      linear2(add("linear2", Linear(options.dim_feedforward, width, {options.bias}))),
      norm1(add("norm1", norm_for(width, options))),
      norm2(add("norm2", norm_for(width, options))),
      options_(options) {}

Tensor TransformerEncoderLayer::forward(const Input& x, const AttentionMasks& masks) {
  Branches pass{options_, is_training(), x, x.where};
  pass.add(norm1, [&](const Input& h) { return self_attn(h, masks); });
  pass.add_feed_forward(norm2, linear1, linear2);
  return pass.x;
}

TransformerDecoderLayer::TransformerDecoderLayer(int64_t width, int64_t heads, const TransformerOptions& options)
    : Layer(width, heads, options),
      self_attn(add("self_attn", attention_for(width, heads, options))),
      multihead_attn(add("multihead_attn", attention_for(width, heads, options))),
      linear1(add("linear1", Linear(width, options.dim_feedforward, {options.bias}))),
      linear2(add("linear2", Linear(options.dim_feedforward, width, {options.bias}))),
      norm1(add("norm1", norm_for(width, options))),
      norm2(add("norm2", norm_for(width, options))),
      norm3(add("norm3", norm_for(width, options))),
      options_(options) {}

Tensor TransformerDecoderLayer::forward(const Input& x, const Tensor& memory, const AttentionMasks& masks,
                                        const AttentionMasks& memory_masks) {
  Branches pass{options_, is_training(), x, x.where};
  pass.add(norm1, [&](const Input& h) { return self_attn(h, masks); });
  pass.add(norm2, [&](const Input& h) { return multihead_attn(h, memory, memory, memory_masks); });
  pass.add_feed_forward(norm3, linear1, linear2);
  return pass.x;
}

}  // namespace backtape::nn
