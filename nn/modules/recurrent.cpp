#include <backtape/autograd/memory.h>
#include <backtape/autograd/ops.h>
#include <backtape/nn/modules/basic.h>
#include <backtape/nn/modules/recurrent.h>

namespace backtape::nn {
namespace {

/// One layer in one direction, over [steps, batch, features].
Sequence<LSTMState> run_lstm(const Tensor& x, const CellWeights& weights, const LSTMState& start) {
  const Tensor bias = weights.input_bias->defined() ? *weights.input_bias + *weights.hidden_bias : Tensor();
  Tensor states[2];
  chunk_into(states, lstm_recurrence(linear(x, *weights.input, bias), *weights.hidden, start.h, start.c));
  const Tensor output = states[0].squeeze(0);
  return {output, {output[-1], states[1][{0, -1}]}};
}

Sequence<LSTMState> run_gru(const Tensor& x, const CellWeights& weights, const LSTMState& start) {
  const Tensor output =
      gru_recurrence(linear(x, *weights.input, *weights.input_bias), *weights.hidden, start.h, *weights.hidden_bias);
  return {output, {output[-1], start.c}};
}

}  // namespace

RecurrentStack::RecurrentStack(int64_t gates, int64_t inputs, int64_t hidden, const RecurrentOptions& options,
                               const std::function<Tensor&(std::string, const Tensor&)>& add_parameter)
    : gates_(gates), hidden_(hidden), options_(options) {
  require(options.num_layers > 0, "a recurrent stack has at least one layer, not {}", options.num_layers);
  const int64_t directions = options.bidirectional ? 2 : 1;
  for (int64_t cell = 0; cell < options.num_layers * directions; ++cell) {
    const auto add = [&](const char* name, const Shape& shape) {
      const Tensor initial = shape.size() == 2 || options.bias ? default_weight(shape, hidden) : Tensor();
      return &add_parameter(fmt::format("{}_l{}{}", name, cell / directions, cell % directions == 1 ? "_reverse" : ""),
                            initial);
    };
    cells_.push_back({add("weight_ih", {gates * hidden, cell < directions ? inputs : directions * hidden}),
                      add("weight_hh", {gates * hidden, hidden}), add("bias_ih", {gates * hidden}),
                      add("bias_hh", {gates * hidden})});
  }
}

std::string RecurrentStack::settings() const { return fmt::format("{}, {}", cells_[0].input->size(1), hidden_); }

Sequence<LSTMState> RecurrentStack::run(const Tensor& x, const LSTMState& start, bool training) const {
  require((x.dim() == 2 || x.dim() == 3) && x.size(x.dim() == 3 && options_.batch_first ? 1 : 0) > 0,
          "takes a sequence with two or three axes and at least one step, not {}", x.shape());
  Tensor input = x.dim() == 2 ? x.unsqueeze(1) : options_.batch_first ? x.transpose(0, 1) : x;
  const Shape batched = {cells_.size(), input.size(1), hidden_};
  const Shape state_shape = x.dim() == 2 ? batched.without(1) : batched;
  const auto first_state = [&](const Tensor& given) {
    if (!given.defined()) return zeros(batched, x.dtype());
    require(given.shape() == state_shape, "an input of shape {} takes a state of {}, not {}", x.shape(), state_shape,
            given.shape());
    return given.reshape(batched);
  };
  const LSTMState first = {first_state(start.h), first_state(start.c)};

  PooledVector<Tensor> last_h;
  PooledVector<Tensor> last_c;
  PooledVector<Tensor> layer_outputs;
  for (int64_t cell = 0; cell < std::ssize(cells_); ++cell) {
    const bool reversed = options_.bidirectional && cell % 2 == 1;
    const auto in_turn = [&](const Tensor& steps) { return reversed ? flip(steps, {0}) : steps; };
    const auto [output, state] =
        (gates_ == 4 ? run_lstm : run_gru)(in_turn(input), cells_[cell], {first.h[cell], first.c[cell]});
    last_h.push_back(state.h);
    last_c.push_back(state.c);
    layer_outputs.push_back(in_turn(output));
    if (options_.bidirectional && !reversed) continue;
    input = options_.bidirectional ? cat(layer_outputs, 2) : layer_outputs[0];
    layer_outputs.clear();
    if (cell + 1 < std::ssize(cells_)) input = dropout(input, options_.dropout, training);
  }
  return {x.dim() == 2           ? input.squeeze(1)
          : options_.batch_first ? input.transpose(0, 1)
                                 : input,
          {stack(last_h).reshape(state_shape), stack(last_c).reshape(state_shape)}};
}

GRU::GRU(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options)
    : Layer(input_size, hidden_size, options),
      stack_(3, input_size, hidden_size, options, std::bind_front(&GRU::add_parameter, this)) {}

Sequence<Tensor> GRU::forward(const Tensor& x, const Tensor& state) const {
  const auto [output, last] = stack_.run(x, {state}, is_training());
  return {output, last.h};
}

LSTM::LSTM(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options)
    : Layer(input_size, hidden_size, options),
      stack_(4, input_size, hidden_size, options, std::bind_front(&LSTM::add_parameter, this)) {}

Sequence<LSTMState> LSTM::forward(const Tensor& x, const LSTMState& state) const {
  return stack_.run(x, state, is_training());
}

}  // namespace backtape::nn
