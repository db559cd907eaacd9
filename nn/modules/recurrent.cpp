#include <backtape/autograd/memory.h>
#include <backtape/autograd/ops.h>
#include <backtape/nn/modules/basic.h>
#include <backtape/nn/modules/recurrent.h>

namespace backtape::nn {
namespace {

CellKind kind_of(Nonlinearity nonlinearity) {
  return nonlinearity == Nonlinearity::Tanh ? CellKind::Tanh : CellKind::ReLU;
}

/// Which steps of [steps, batch, ...] belong to their examples. Without lengths, all do.
class Steps {
 public:
  Steps(const Tensor& lengths, int64_t steps, int64_t batch) {
    if (!lengths.defined()) return;
    require(lengths.dtype() == kInt64 && lengths.dim() <= 1 && lengths.numel() == batch,
            "{} examples take int64 lengths of [{}], not {} {}", batch, batch, lengths.dtype(), lengths.shape());
    check_all(lengths > 0 && lengths <= steps, "a length is not from 1 to the number of steps");
    const Tensor times = arange(steps).unsqueeze(1);
    last_ = lengths.reshape({1, batch}) - 1;
    counts_ = (times <= last_).unsqueeze(2);
    mirror_ = where(times <= last_, last_ - times, times);
  }

  Tensor masked(const Tensor& x) const { return counts_.defined() ? where(counts_, x, 0) : x; }
  Tensor masked_at(int64_t step, const Tensor& x) const { return counts_.defined() ? where(counts_[step], x, 0) : x; }
  /// Each example's own steps in reverse, with its padding still at the end.
  Tensor reversed(const Tensor& x) const { return counts_.defined() ? at_times(x, mirror_) : flip(x, {0}); }
  Tensor last_of(const Tensor& x) const { return counts_.defined() ? at_times(x, last_)[0] : x[-1]; }

 private:
  static Tensor at_times(const Tensor& x, const Tensor& times) {
    return gather(x, 0, times.unsqueeze(2).expand({-1, -1, x.size(2)}));
  }

  Tensor last_, counts_, mirror_;
};

Tensor activated(CellKind kind, Tensor sums) {
  return kind == CellKind::Tanh ? tanh(std::move(sums)) : relu(std::move(sums));
}

/// One layer in one direction, over [steps, batch, features]. It gives the states after each step.
LSTMState run_layer(CellKind kind, const Tensor& x, const CellWeights& weights, const LSTMState& start,
                    const Steps& steps) {
  if (kind == CellKind::Gru)
    return {
        gru_recurrence(linear(x, *weights.input, *weights.input_bias), *weights.hidden, start.h, *weights.hidden_bias)};
  const Tensor bias = weights.input_bias->defined() ? *weights.input_bias + *weights.hidden_bias : Tensor();
  const Tensor from_input = linear(x, *weights.input, bias);
  PooledVector<Tensor> states(kind == CellKind::Lstm ? 2 : x.size(0));
  if (kind == CellKind::Lstm) {
    chunk_into(states, lstm_recurrence(from_input, *weights.hidden, start.h, start.c));
    return {states[0].squeeze(0), states[1].squeeze(0)};
  }
  // Unlike the others' states, this one could overflow in the padding.
  for (int64_t step = 0; step < x.size(0); ++step)
    states[step] = steps.masked_at(
        step, activated(kind, from_input[step] + linear(step > 0 ? states[step - 1] : start.h, *weights.hidden)));
  return {stack(states)};
}

Tensor first_state(const Tensor& given, const Tensor& x, const Shape& shape) {
  if (!given.defined()) return zeros(shape, x.dtype());
  require(given.shape() == shape, "an input of shape {} takes a state of {}, not {}", x.shape(), shape, given.shape());
  return given;
}

}  // namespace

CellWeights add_cell_weights(CellKind kind, int64_t inputs, int64_t hidden, bool has_bias, std::string_view suffix,
                             const AddParameter& add_parameter) {
  const int64_t rows = (kind == CellKind::Lstm ? 4 : kind == CellKind::Gru ? 3 : 1) * hidden;
  const auto add = [&](const char* name, const Shape& shape) {
    return &add_parameter(name + std::string(suffix),
                          shape.size() == 2 || has_bias ? default_weight(shape, hidden) : Tensor());
  };
  return {add("weight_ih", {rows, inputs}), add("weight_hh", {rows, hidden}), add("bias_ih", {rows}),
          add("bias_hh", {rows})};
}

LSTMState run_cell(CellKind kind, const CellWeights& weights, const Tensor& x, const LSTMState& state) {
  require(x.dim() == 1 || x.dim() == 2, "takes [batch, features] or [features], not {}", x.shape());
  const Shape shape = x.shape().with(-1, weights.hidden->size(1));
  const Tensor h = first_state(state.h, x, shape);
  const Tensor from_input = linear(x, *weights.input, *weights.input_bias);
  Tensor from_state = linear(h, *weights.hidden, *weights.hidden_bias);
  if (kind == CellKind::Lstm) {
    Tensor gates[4];
    chunk_into(gates, from_input + std::move(from_state), -1);
    const Tensor c = sigmoid(gates[1]) * first_state(state.c, x, shape) + sigmoid(gates[0]) * tanh(gates[2]);
    return {sigmoid(gates[3]) * tanh(c), c};
  }
  if (kind != CellKind::Gru) return {activated(kind, from_input + std::move(from_state))};
  Tensor own[3];
  Tensor earlier[3];
  chunk_into(own, from_input, -1), chunk_into(earlier, from_state, -1);
  const Tensor candidate = tanh(own[2] + sigmoid(own[0] + earlier[0]) * earlier[2]);
  return {candidate + sigmoid(own[1] + earlier[1]) * (h - candidate)};
}

RecurrentStack::RecurrentStack(CellKind kind, int64_t inputs, int64_t hidden, const RecurrentOptions& options,
                               const AddParameter& add_parameter)
    : kind_(kind), hidden_(hidden), options_(options) {
  require(options.num_layers > 0, "a recurrent stack has at least one layer, not {}", options.num_layers);
  const int64_t directions = options.bidirectional ? 2 : 1;
  for (int64_t cell = 0; cell < options.num_layers * directions; ++cell) {
    const std::string suffix = fmt::format("_l{}{}", cell / directions, cell % directions == 1 ? "_reverse" : "");
    cells_.push_back(add_cell_weights(kind, cell < directions ? inputs : directions * hidden, hidden, options.bias,
                                      suffix, add_parameter));
  }
}

std::string RecurrentStack::settings() const { return fmt::format("{}, {}", cells_[0].input->size(1), hidden_); }

Sequence<LSTMState> RecurrentStack::run(const Tensor& x, const LSTMState& start, const Tensor& lengths,
                                        bool training) const {
  require((x.dim() == 2 || x.dim() == 3) && x.size(x.dim() == 3 && options_.batch_first ? 1 : 0) > 0,
          "takes a sequence with two or three axes and at least one step, not {}", x.shape());
  Tensor input = x.dim() == 2 ? x.unsqueeze(1) : options_.batch_first ? x.transpose(0, 1) : x;
  const Steps steps(lengths, input.size(0), input.size(1));
  input = steps.masked(input);
  const Shape batched = {cells_.size(), input.size(1), hidden_};
  const Shape state_shape = x.dim() == 2 ? batched.without(1) : batched;
  const bool has_c = kind_ == CellKind::Lstm;
  const LSTMState first = {first_state(start.h, x, state_shape).reshape(batched),
                           has_c ? first_state(start.c, x, state_shape).reshape(batched) : Tensor()};

  PooledVector<Tensor> last_h;
  PooledVector<Tensor> last_c;
  PooledVector<Tensor> layer_outputs;
  for (int64_t cell = 0; cell < std::ssize(cells_); ++cell) {
    const bool reversed = options_.bidirectional && cell % 2 == 1;
    const auto in_turn = [&](const Tensor& all) { return reversed ? steps.reversed(all) : all; };
    const LSTMState states =
        run_layer(kind_, in_turn(input), cells_[cell], {first.h[cell], has_c ? first.c[cell] : Tensor()}, steps);
    last_h.push_back(steps.last_of(states.h));
    if (has_c) last_c.push_back(steps.last_of(states.c));
    layer_outputs.push_back(steps.masked(in_turn(states.h)));
    if (options_.bidirectional && !reversed) continue;
    input = options_.bidirectional ? cat(layer_outputs, 2) : layer_outputs[0];
    layer_outputs.clear();
    if (cell + 1 < std::ssize(cells_)) input = dropout(input, options_.dropout, training);
  }
  return {x.dim() == 2           ? input.squeeze(1)
          : options_.batch_first ? input.transpose(0, 1)
                                 : input,
          {stack(last_h).reshape(state_shape), has_c ? stack(last_c).reshape(state_shape) : Tensor()}};
}

RNN::RNN(int64_t input_size, int64_t hidden_size, const RNNOptions& options)
    : Recurrent(kind_of(options.nonlinearity), input_size, hidden_size, options) {}
GRU::GRU(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options)
    : Recurrent(CellKind::Gru, input_size, hidden_size, options) {}
LSTM::LSTM(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options)
    : Recurrent(CellKind::Lstm, input_size, hidden_size, options) {}

RNNCell::RNNCell(int64_t input_size, int64_t hidden_size, const RNNCellOptions& options)
    : Cell(kind_of(options.nonlinearity), input_size, hidden_size, options) {}
GRUCell::GRUCell(int64_t input_size, int64_t hidden_size, const CellOptions& options)
    : Cell(CellKind::Gru, input_size, hidden_size, options) {}
LSTMCell::LSTMCell(int64_t input_size, int64_t hidden_size, const CellOptions& options)
    : Cell(CellKind::Lstm, input_size, hidden_size, options) {}

}  // namespace backtape::nn
