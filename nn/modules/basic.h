#pragma once

#include <backtape/nn/layer.h>

#include <optional>

namespace backtape::nn {

/// Whether a Linear has a bias.
struct LinearOptions {
  bool bias = true;
};

/// x[..., in] → x weightᵀ + bias.
class Linear : public BuiltInLayer<Linear> {
 public:
  Linear(int64_t in_features, int64_t out_features, LinearOptions options = {});
  Tensor forward(const Tensor& x) const;

  Tensor& weight;  ///< [out, in]
  Tensor& bias;    ///< [out], or undefined

 private:
  std::string settings() const override;
};

/// Merges the axes from `first` to `last`: by default, all but the batch.
class Flatten : public BuiltInLayer<Flatten> {
 public:
  explicit Flatten(Axis first = 1, Axis last = -1);
  Tensor forward(const Tensor& x) const { return x.flatten(first_, last_); }

 private:
  int64_t first_;
  int64_t last_;
};

/// Splits an axis into several.
class Unflatten : public BuiltInLayer<Unflatten> {
 public:
  Unflatten(Axis axis, const Shape& sizes);
  Tensor forward(const Tensor& x) const { return x.unflatten(axis_, sizes_); }

 private:
  int64_t axis_;
  Shape sizes_;
};

/// Zeroes elements with probability p in training mode, and scales the others up.
class Dropout : public BuiltInLayer<Dropout> {
 public:
  explicit Dropout(double p = 0.5);
  Tensor forward(const Tensor& x) const;

 private:
  std::string settings() const override { return fmt::format("{}", p_); }

  double p_;
};

/// The same for whole channels of [batch, channels, ...].
class Dropout2d : public BuiltInLayer<Dropout2d> {
 public:
  explicit Dropout2d(double p = 0.5);
  Tensor forward(const Tensor& x) const { return x.dropout2d(p_, is_training()); }

 private:
  std::string settings() const override { return fmt::format("{}", p_); }

  double p_;
};

/// Whether an Embedding has a row for padding.
struct EmbeddingOptions {
  std::optional<int64_t> padding_idx{};  ///< A row that starts as zeros, and gets no gradient.
};

/// From integer indices to the rows of a table.
class Embedding : public BuiltInLayer<Embedding> {
 public:
  Embedding(int64_t count, int64_t width, EmbeddingOptions options = {});
  Tensor forward(const Tensor& indices) const;

  Tensor& weight;  ///< [count, width]

 private:
  std::string settings() const override { return fmt::format("{}, {}", weight.size(0), weight.size(1)); }

  EmbeddingOptions options_;
};

/// Uniform in ±1/√fan_in, PyTorch's default, laid out with the first axis last as products want it.
Tensor default_weight(const Shape& shape, int64_t fan_in);

}  // namespace backtape::nn
