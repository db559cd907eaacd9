#pragma once

#include <backtape/autograd/tensor.h>

#include <optional>

namespace backtape {

/// What each query may see, and how its scores are scaled.
struct AttentionOptions {
  /// Broadcast to [..., queries, keys]: bool, true where a query may look; or floats, added to the scores.
  Tensor attn_mask{};
  double dropout_p = 0;
  bool is_causal = false;         ///< Query i sees keys 0 to i.
  std::optional<double> scale{};  ///< By default, 1 / √width.
  bool enable_gqa = false;        ///< Keys and values have fewer heads, on axis −3. Each serves a run of the query's.
};

/// softmax(query keyᵀ · scale) value, for [..., queries, width], [..., keys, width] and [..., keys, any].
/// A query that may see no key gives zeros. For long sequences, memory grows with the length, not its square, unless
/// there is dropout or a mask that needs a gradient.
Tensor scaled_dot_product_attention(const Input& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

}  // namespace backtape
