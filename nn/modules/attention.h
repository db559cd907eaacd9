#pragma once

#include <backtape/nn/modules/basic.h>

namespace backtape::nn {

/// As in PyTorch's layer.
struct MultiheadOptions {
  double dropout = 0;
  bool bias = true;
  bool batch_first = false;  ///< Inputs are [batch, length, width], not [length, batch, width].
};

/// As in PyTorch's layer, and unlike scaled_dot_product_attention, true forbids a look.
struct AttentionMasks {
  Tensor key_padding_mask{};  ///< [batch, keys], bool or added floats.
  Tensor attn_mask{};         ///< [queries, keys] or [batch × heads, queries, keys], likewise.
  bool is_causal = false;
};

/// Projects query, key and value, attends in each of `heads` parts of the width, and projects again.
class MultiheadAttention : public BuiltInLayer<MultiheadAttention> {
 public:
  MultiheadAttention(int64_t width, int64_t heads, MultiheadOptions options = {});

  /// The output alone, without the attention weights. The batch axis is optional.
  Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionMasks& masks = {});
  /// Self-attention.
  Tensor forward(const Tensor& x, const AttentionMasks& masks = {}) { return forward(x, x, x, masks); }

  /// These let the masks be given in braces.
  using Layer::operator();
  Tensor operator()(const Input& x, const AttentionMasks& masks) { return Layer::operator()(x, masks); }
  Tensor operator()(const Input& query, const Tensor& key, const Tensor& value, const AttentionMasks& masks) {
    return Layer::operator()(query, key, value, masks);
  }

  Tensor& in_proj_weight;  ///< The projections of query, key and value, stacked.
  Tensor& in_proj_bias;
  Linear& out_proj;

 private:
  std::string settings() const override { return fmt::format("{}, {}", in_proj_weight.size(1), heads_); }
  Tensor added_scores(const AttentionMasks& masks, int64_t batch, int64_t queries, int64_t keys) const;

  int64_t heads_;
  MultiheadOptions options_;
};

}  // namespace backtape::nn
