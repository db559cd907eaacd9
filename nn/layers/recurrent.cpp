#include <backtape/autograd/ops.h>
#include <backtape/nn/layers/basic.h>
#include <backtape/nn/layers/recurrent.h>

namespace backtape::nn {
namespace {

/// `from_input` and `from_state` are each step's two projections, with the gates in PyTorch's order.
LSTMState lstm_step(const Tensor& from_input, const Tensor& from_state, const LSTMState& before) {
  const std::vector<Tensor> gates = chunk(from_input + from_state, 4, 1);
  const Tensor c = sigmoid(gates[1]) * before.c + sigmoid(gates[0]) * tanh(gates[2]);
  return {sigmoid(gates[3]) * tanh(c), c};
}

LSTMState gru_step(const Tensor& from_input, const Tensor& from_state, const LSTMState& before) {
  const std::vector<Tensor> x = chunk(from_input, 3, 1);
  const std::vector<Tensor> h = chunk(from_state, 3, 1);
  const Tensor candidate = tanh(x[2] + sigmoid(x[0] + h[0]) * h[2]);
  return {candidate + sigmoid(x[1] + h[1]) * (before.h - candidate), before.c};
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
  require((x.dim() == 2 || x.dim() == 3) && x.numel() > 0, "takes a sequence with two or three axes, not {}",
          x.shape());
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

  std::vector<Tensor> last_h;
  std::vector<Tensor> last_c;
  std::vector<Tensor> layer_outputs;
  for (int64_t cell = 0; cell < std::ssize(cells_); ++cell) {
    const CellWeights& weights = cells_[cell];
    const bool reversed = options_.bidirectional && cell % 2 == 1;
    LSTMState state = {first.h[cell], first.c[cell]};
    std::vector<Tensor> steps = unbind(linear(input, *weights.input, *weights.input_bias));
    for (size_t i = 0; i < steps.size(); ++i) {
      Tensor& step = steps[reversed ? steps.size() - 1 - i : i];
      state = (gates_ == 4 ? lstm_step : gru_step)(step, linear(state.h, *weights.hidden, *weights.hidden_bias), state);
      step = state.h;
    }
    last_h.push_back(state.h);
    last_c.push_back(state.c);
    layer_outputs.push_back(stack(steps));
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
