#pragma once

// A small causal transformer. The text example trains it, and the benchmarks time it.

#include <backtape/backtape.h>

namespace bt = backtape;

struct Block : bt::nn::Layer<Block> {
  Block(int64_t width, int64_t heads, bool causal = true)
      : Layer(width, heads, causal),
        is_causal(causal),
        norm1(add("norm1", bt::nn::LayerNorm(width))),
        attention(add("attention", bt::nn::MultiheadAttention(width, heads, {.batch_first = true}))),
        norm2(add("norm2", bt::nn::LayerNorm(width))),
        mlp(add("mlp", bt::nn::Sequential{bt::nn::Linear(width, 4 * width), bt::nn::GELUTanh(),
                                          bt::nn::Linear(4 * width, width)})) {}

  bt::Tensor forward(const bt::Tensor& x) {
    const bt::Tensor mixed = x + attention(norm1(x), {.is_causal = is_causal});
    return mixed + mlp(norm2(mixed));
  }

  bool is_causal;
  bt::nn::LayerNorm& norm1;
  bt::nn::MultiheadAttention& attention;
  bt::nn::LayerNorm& norm2;
  bt::nn::Sequential& mlp;
};

struct Transformer : bt::nn::Layer<Transformer> {
  Transformer(int64_t vocabulary, int64_t context, int64_t width, int64_t heads, int64_t depth)
      : Layer(vocabulary, context, width, heads, depth),
        embed(add("embed", bt::nn::Embedding(vocabulary, width))),
        place(add_parameter("place", bt::zeros({context, width}))),
        blocks(add("blocks", bt::nn::ModuleList<Block>(depth, width, heads))),
        head(add("head", bt::nn::Sequential{bt::nn::LayerNorm(width), bt::nn::Linear(width, vocabulary)})) {}

  /// From tokens of [batch, length] to the next token's logits, [batch × length, vocabulary].
  bt::Tensor forward(const bt::Tensor& tokens) {
    bt::Tensor x = embed(tokens) + place[bt::Slice(0, tokens.size(1))];
    for (Block& block : blocks) x = block(x);
    return head(x).flatten(0, 1);
  }

  bt::nn::Embedding& embed;
  bt::Tensor& place;
  bt::nn::ModuleList<Block>& blocks;
  bt::nn::Sequential& head;
};
