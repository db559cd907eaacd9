#pragma once

#include <backtape/autograd/ops/unary.h>
#include <backtape/nn/modules/attention.h>
#include <backtape/nn/modules/normalization.h>

namespace backtape::nn {

/// As in PyTorch's layers.
struct TransformerOptions {
  int64_t dim_feedforward = 2048;
  double dropout = 0.1;
  std::function<Tensor(const Tensor&)> activation = relu;
  double layer_norm_eps = 1e-5;
  bool batch_first = false;
  bool norm_first = false;  ///< Normalize before each branch, not after its sum.
  bool bias = true;
};

/// Self-attention and a feed-forward branch, each with a residual sum and a layer norm.
class TransformerEncoderLayer : public BuiltInLayer<TransformerEncoderLayer> {
 public:
  TransformerEncoderLayer(int64_t width, int64_t heads, const TransformerOptions& options = {});
  Tensor forward(const Input& x, const AttentionMasks& masks = {});

  /// This lets the masks be given in braces.
  using Layer::operator();
  Tensor operator()(const Input& x, const AttentionMasks& masks) { return Layer::operator()(x, masks); }

  MultiheadAttention& self_attn;
  Linear& linear1;
  Linear& linear2;
  LayerNorm& norm1;
  LayerNorm& norm2;

 private:
  TransformerOptions options_;
};

/// The same with a branch between those two, which attends to an encoder's output.
class TransformerDecoderLayer : public BuiltInLayer<TransformerDecoderLayer> {
 public:
  TransformerDecoderLayer(int64_t width, int64_t heads, const TransformerOptions& options = {});
  Tensor forward(const Input& x, const Tensor& memory, const AttentionMasks& masks = {},
                 const AttentionMasks& memory_masks = {});

  /// This lets the masks be given in braces.
  using Layer::operator();
  Tensor operator()(const Input& x, const Tensor& memory, const AttentionMasks& masks,
                    const AttentionMasks& memory_masks = {}) {
    return Layer::operator()(x, memory, masks, memory_masks);
  }

  MultiheadAttention& self_attn;
  MultiheadAttention& multihead_attn;
  Linear& linear1;
  Linear& linear2;
  LayerNorm& norm1;
  LayerNorm& norm2;
  LayerNorm& norm3;

 private:
  TransformerOptions options_;
};

}  // namespace backtape::nn
