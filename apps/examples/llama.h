#pragma once

// A small model in the style of Llama: RMS norms, rotary positions, grouped-query attention and gated feed-forward
// layers.

#include <backtape/backtape.h>

namespace bt = backtape;

/// Turns pairs of channels of [batch, heads, length, width] by angles that grow with the position.
inline bt::Tensor rotated(const bt::Tensor& x) {
  const bt::Tensor angles =
      bt::outer(bt::arange(x.size(2), x.dtype()), bt::pow(10000, -bt::arange(0, x.size(3), 2, x.dtype()) / x.size(3)));
  const bt::Tensors halves = x.chunk(2, -1);
  return bt::cat(
      {halves[0] * angles.cos() - halves[1] * angles.sin(), halves[0] * angles.sin() + halves[1] * angles.cos()}, -1);
}

struct LlamaBlock : bt::nn::Layer<LlamaBlock> {
  static constexpr int64_t kHeadWidth = 16;

  explicit LlamaBlock(int64_t channels) : Layer(channels), width(channels) {}

  bt::Tensor forward(const bt::Tensor& x) {
    const bt::Tensor h = norm1(x);
    const auto heads = [&](bt::nn::Linear& layer) { return layer(h).unflatten(2, {-1, kHeadWidth}).transpose(1, 2); };
    const bt::Tensor seen = bt::scaled_dot_product_attention(rotated(heads(query)), rotated(heads(key)), heads(value),
                                                             {.is_causal = true, .enable_gqa = true});
    const bt::Tensor mixed = x + out(seen.transpose(1, 2).flatten(2));
    const bt::Tensors gates = up(norm2(mixed)).chunk(2, -1);
    return mixed + down(gates[0].silu() * gates[1]);
  }

  int64_t width;
  bt::nn::RMSNorm& norm1 = add("norm1", bt::nn::RMSNorm(width));
  bt::nn::Linear& query = add("query", bt::nn::Linear(width, width, {.bias = false}));
  bt::nn::Linear& key = add("key", bt::nn::Linear(width, width / 2, {.bias = false}));
  bt::nn::Linear& value = add("value", bt::nn::Linear(width, width / 2, {.bias = false}));
  bt::nn::Linear& out = add("out", bt::nn::Linear(width, width, {.bias = false}));
  bt::nn::RMSNorm& norm2 = add("norm2", bt::nn::RMSNorm(width));
  bt::nn::Linear& up = add("up", bt::nn::Linear(width, 6 * width, {.bias = false}));
  bt::nn::Linear& down = add("down", bt::nn::Linear(3 * width, width, {.bias = false}));
};

/// From tokens of [batch, length] to the next token's logits, [batch, length, vocabulary].
inline bt::nn::Sequential llama(int64_t vocabulary, int64_t width, int64_t depth) {
  bt::nn::Sequential model{bt::nn::Embedding(vocabulary, width)};
  for (int64_t i = 0; i < depth; ++i) model.append(LlamaBlock(width));
  model.append(bt::nn::RMSNorm(width));
  model.append(bt::nn::Linear(width, vocabulary, {.bias = false}));
  return model;
}
