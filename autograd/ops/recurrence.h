#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// The recurrence of nn::LSTM. `gates` is [steps, batch, 4 × hidden]: each step's projected input, with
/// all biases. `weight` is [4 × hidden, hidden], and h and c are [batch, hidden]. The result is
/// [2, steps, batch, hidden]: h after each step, then c.
Tensor lstm_recurrence(const Input& gates, const Tensor& weight, const Tensor& h, const Tensor& c);

/// The same for a GRU, whose gates are 3 × hidden wide. The optional bias belongs to the weight. Gives h after each
/// step.
Tensor gru_recurrence(const Input& gates, const Tensor& weight, const Tensor& h, const Tensor& bias = {});

}  // namespace backtape
