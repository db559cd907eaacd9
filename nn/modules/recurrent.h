#pragma once

// Recurrent layers, for inputs of [length, batch, features]. The batch axis is optional. With int64 `lengths`, one for
// each example, the steps beyond count for nothing: their outputs are 0, and the state is that after the example's last
// step.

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

/// Of a plain recurrent layer.
enum class Nonlinearity : std::uint8_t { Tanh, ReLU };

/// For RNN.
struct RNNOptions {
  int64_t num_layers = 1;
  Nonlinearity nonlinearity = Nonlinearity::Tanh;
  bool bias = true;
  bool batch_first = false;
  double dropout = 0;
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

/// What one step computes.
enum class CellKind : std::uint8_t { Tanh, ReLU, Gru, Lstm };
using AddParameter = std::function<Tensor&(std::string, const Tensor&)>;

/// The loop over layers and directions. Only an LSTM has a c.
class RecurrentStack {
 public:
  RecurrentStack(CellKind kind, int64_t inputs, int64_t hidden, const RecurrentOptions& options,
                 const AddParameter& add_parameter);
  Sequence<LSTMState> run(const Tensor& x, const LSTMState& start, const Tensor& lengths, bool training) const;
  std::string settings() const;

 private:
  CellKind kind_;
  int64_t hidden_;
  RecurrentOptions options_;
  std::vector<CellWeights> cells_;
};

/// The base of the recurrent layers.
template <class Self, class State>
class Recurrent : public BuiltInLayer<Self> {
 public:
  BACKTAPE_LAYER_BASE(Recurrent)

  /// The state starts as zeros unless given.
  Sequence<State> forward(const Tensor& x, const State& state = {}, const Tensor& lengths = {}) const {
    auto [output, last] = stack_.run(x, {state}, lengths, this->is_training());
    if constexpr (std::same_as<State, Tensor>) {
      return {std::move(output), std::move(last.h)};
    } else {
      return {std::move(output), std::move(last)};
    }
  }
  /// This lets the state be given in braces.
  using BuiltInLayer<Self>::operator();
  Sequence<State> operator()(const Input& x, const State& state, const Tensor& lengths = {}) {
    return BuiltInLayer<Self>::operator()(x, state, lengths);
  }

 protected:
  template <class Options>
  BACKTAPE_OUT_OF_LINE Recurrent(CellKind kind, int64_t inputs, int64_t hidden, const Options& options)
      : BuiltInLayer<Self>(inputs, hidden, options),
        stack_(kind, inputs, hidden,
               {options.num_layers, options.bias, options.batch_first, options.dropout, options.bidirectional},
               std::bind_front(&Recurrent::add_parameter, this)) {}

 private:
  std::string settings() const override { return stack_.settings(); }

  RecurrentStack stack_;
};

/// Elman's plain recurrence, gated recurrent units, and long short-term memory.
struct RNN : Recurrent<RNN, Tensor> {
  RNN(int64_t input_size, int64_t hidden_size, const RNNOptions& options = {});
};
struct GRU : Recurrent<GRU, Tensor> {
  GRU(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {});
};
struct LSTM : Recurrent<LSTM, LSTMState> {
  LSTM(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {});
};

/// Only an RNNCell has a choice of nonlinearity.
struct CellOptions {
  bool bias = true;
};
struct RNNCellOptions {
  bool bias = true;
  Nonlinearity nonlinearity = Nonlinearity::Tanh;
};

CellWeights add_cell_weights(CellKind kind, int64_t inputs, int64_t hidden, bool has_bias, std::string_view suffix,
                             const AddParameter& add_parameter);
LSTMState run_cell(CellKind kind, const CellWeights& weights, const Tensor& x, const LSTMState& state);

/// The base of the cells, which take one step on [batch, features] or [features], and give the new state.
template <class Self, class State>
class Cell : public BuiltInLayer<Self> {
  CellKind kind_;
  CellWeights weights_;

 public:
  BACKTAPE_LAYER_BASE(Cell)

  State forward(const Tensor& x, const State& state = {}) const {
    if constexpr (std::same_as<State, Tensor>) {
      return run_cell(kind_, weights_, x, {state}).h;
    } else {
      return run_cell(kind_, weights_, x, state);
    }
  }
  using BuiltInLayer<Self>::operator();
  State operator()(const Input& x, const State& state) { return BuiltInLayer<Self>::operator()(x, state); }

  Tensor& weight_ih = *weights_.input;
  Tensor& weight_hh = *weights_.hidden;
  Tensor& bias_ih = *weights_.input_bias;
  Tensor& bias_hh = *weights_.hidden_bias;

 protected:
  template <class Options>
  BACKTAPE_OUT_OF_LINE Cell(CellKind kind, int64_t inputs, int64_t hidden, const Options& options)
      : BuiltInLayer<Self>(inputs, hidden, options),
        kind_(kind),
        weights_(
            add_cell_weights(kind, inputs, hidden, options.bias, "", std::bind_front(&Cell::add_parameter, this))) {}
};

struct RNNCell : Cell<RNNCell, Tensor> {
  RNNCell(int64_t input_size, int64_t hidden_size, const RNNCellOptions& options = {});
};
struct GRUCell : Cell<GRUCell, Tensor> {
  GRUCell(int64_t input_size, int64_t hidden_size, const CellOptions& options = {});
};
struct LSTMCell : Cell<LSTMCell, LSTMState> {
  LSTMCell(int64_t input_size, int64_t hidden_size, const CellOptions& options = {});
};

}  // namespace backtape::nn
