#pragma once

// Recurrent layers, for inputs of [length, batch, features]. The batch axis is optional.

#include <backtape/nn/layer.h>

namespace backtape::nn {

/// For GRU and LSTM.
struct RecurrentOptions {
  int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;
  double dropout = 0;  ///< Between layers.
  bool bidirectional = false;
};

/// The last layer's output at each step, and the state after the last step.
template <class State>
struct Sequence {
  Tensor output;
  State state;
};

/// Each is [layers × directions, batch, hidden].
struct LSTMState {
  Tensor h{};
  Tensor c{};
};

/// The weights of one layer in one direction, as the owner's slots.
struct CellWeights {
  Tensor* input;
  Tensor* hidden;
  Tensor* input_bias;
  Tensor* hidden_bias;
};

/// The loop over layers and directions. `gates` is 3 for a GRU, which has no c, and 4 for an LSTM.
class RecurrentStack {
 public:
  RecurrentStack(int64_t gates, int64_t inputs, int64_t hidden, const RecurrentOptions& options,
                 const std::function<Tensor&(std::string, const Tensor&)>& add_parameter);
  Sequence<LSTMState> run(const Tensor& x, const LSTMState& start, bool training) const;
  std::string settings() const;

 private:
  int64_t gates_;
  int64_t hidden_;
  RecurrentOptions options_;
  std::vector<CellWeights> cells_;
};

/// Gated recurrent units.
class GRU : public BuiltInLayer<GRU> {
 public:
  GRU(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {});
  /// The state starts as zeros unless given.
  Sequence<Tensor> forward(const Tensor& x, const Tensor& state = {}) const;

 private:
  std::string settings() const override { return stack_.settings(); }

  RecurrentStack stack_;
};

/// Long short-term memory.
class LSTM : public BuiltInLayer<LSTM> {
 public:
  LSTM(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {});
  Sequence<LSTMState> forward(const Tensor& x, const LSTMState& state = {}) const;

 private:
  std::string settings() const override { return stack_.settings(); }

  RecurrentStack stack_;
};

}  // namespace backtape::nn
