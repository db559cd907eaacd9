#include <backtape/autograd/cpu/product.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

namespace backtape {
namespace {

using namespace detail;

using kernels::Cell;

/// b[k, n] in the panels that the tile reads, packed once for all the steps.
class PackedWeights {
 public:
  /// Each of the `parts` runs of columns starts a panel.
  PackedWeights(const Tensor& b, int64_t parts)
      : width_(kernels::of(b.dtype()).panel_width),
        per_part_(ceil_div(b.size(1) / parts, width_)),
        panels_(allocate({parts * per_part_, b.size(0), width_}, b.dtype())) {
    const int64_t columns = b.size(1) / parts;
    parallel_for(panels_.size(0), b.numel(), [&](int64_t begin, int64_t end) {
      for (int64_t panel = begin; panel < end; ++panel) {
        const auto [part, column] = std::pair(panel / per_part_, panel % per_part_ * width_);
        std::byte* const first = data(b) + (part * columns + column) * b.strides()[1] * element_size(b.dtype());
        kernels::of(b.dtype()).pack(b.size(0), std::min(width_, columns - column),
                                    {first, b.strides()[0], b.strides()[1]}, at(part, column).data);
      }
    });
  }

  /// The panels from a column of a part on.
  kernels::Block at(int64_t part, int64_t column) const {
    return {data(panels_) + (part * per_part_ + column / width_) * step() * element_size(panels_.dtype()), width_};
  }
  int64_t step() const { return panels_.strides()[0]; }

 private:
  int64_t width_;
  int64_t per_part_;
  Tensor panels_;
};

/// The steps of one layer. Its tensors are row-major.
struct Recurrence {
  /// Some rows of the batch, and some of their units.
  struct Share {
    int64_t row, rows, unit, units;
  };

  Cell cell;
  Tensor kept;    // [steps, batch, 4 × hidden]
  Tensor states;  // [h and perhaps c, 1 + steps, batch, hidden], the given state first

  int64_t steps() const { return kept.size(0); }
  int64_t hidden() const { return states.size(3); }
  int64_t gates() const { return cell == Cell::Lstm ? 4 : 3; }

  /// Where a share starts in one step of a tensor of [steps, batch, any].
  static std::byte* at(const Tensor& x, int64_t step, Share share, int64_t column = 0) {
    return data(x) + ((step * x.shape()[1] + share.row) * x.shape()[2] + share.unit + column) * element_size(x.dtype());
  }

  /// Calls `body(turn, share)` for each turn in order. If the weights fit a core's cache, each thread takes its own
  /// rows through all the turns, and never waits. Otherwise it keeps to its own units, and so to its own part of the
  /// weights.
  void for_turns(int64_t turns, const auto& body) const {
    constexpr int64_t kCachedBytes = 384 << 10;
    constexpr int64_t kLeastRows = 8;
    const DType type = states.dtype();
    const int64_t batch = kept.size(1);
    const int64_t cycles = kernels::product_cycles(type, batch, gates() * hidden(), hidden());
    if (gates() * hidden() * hidden() * element_size(type) <= kCachedBytes) {
      return parallel_for(batch, turns * cycles, [&](int64_t begin, int64_t end) {
        for (int64_t turn = 0; turn < turns; ++turn) body(turn, Share{begin, end - begin, 0, hidden()});
      });
    }
    const int64_t width = kernels::of(type).panel_width;
    const int64_t panels = ceil_div(hidden(), width);
    const int64_t across = std::min<int64_t>(panels, get_num_threads());
    const int64_t down = std::min(get_num_threads() / across, ceil_div(batch, kLeastRows));
    for (int64_t turn = 0; turn < turns; ++turn) {
      parallel_for(across * down, cycles, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t row = batch * (i % down) / down;
          const int64_t unit = panels * (i / down) / across * width;
          body(turn, Share{row, batch * (i % down + 1) / down - row, unit,
                           std::min(panels * (i / down + 1) / across * width, hidden()) - unit});
        }
      });
    }
  }

  void forward(const Tensor& from_input, const Tensor& weight, const Tensor& bias) const {
    const kernels::Kernels& table = kernels::of(states.dtype());
    const PackedWeights packed(weight.mT(), gates());
    for_turns(steps(), [&, h = states[0], carried = states[-1], width = hidden()](int64_t step, Share share) {
      for (int64_t gate = 0; gate < gates(); ++gate) {
        table.multiply(
            {.m = share.rows,
             .n = share.units,
             .k = width,
             .a = {at(h, step, share, -share.unit), width},
             .b = packed.at(gate, share.unit),
             .c = {at(kept, step, share, gate * width), 4 * width},
             .bias = bias.defined() ? data(bias) + (gate * width + share.unit) * element_size(bias.dtype()) : nullptr,
             .panel_step = packed.step()});
      }
      table.cell[cell]({.rows = share.rows,
                        .units = share.units,
                        .hidden = width,
                        .from_input = at(from_input, step, share),
                        .kept = at(kept, step, share),
                        .before = at(carried, step, share),
                        .c = at(carried, step + 1, share),
                        .h = at(h, step + 1, share)});
    });
  }

  /// `slopes` is laid out as `states`. It starts as their gradient from above, and ends as the whole. Gives the
  /// gradients of the input's and the state's shares of the gates.
  std::array<Tensor, 2> backward(const Tensor& weight, const Tensor& slopes) const {
    const kernels::Kernels& table = kernels::of(states.dtype());
    const PackedWeights packed(weight, 1);
    const Tensor from_input = allocate(kept.shape().with(2, gates() * hidden()), kept.dtype());
    const Tensor from_state = cell == Cell::Lstm ? from_input : allocate_as(from_input, kept.dtype());
    // A turn passes all the later step's gates back to a share of h, which is all that its own gates then need.
    for_turns(steps() + 1, [&, carried = states[-1], of_h = slopes[0], of_carried = slopes[-1], width = hidden()](
                               int64_t turn, Share share) {
      const int64_t later = steps() - turn;
      if (turn > 0) {
        table.multiply({.m = share.rows,
                        .n = share.units,
                        .k = gates() * width,
                        .a = {at(from_state, later, share, -share.unit), gates() * width},
                        .b = packed.at(0, share.unit),
                        .c = {at(of_h, later, share), width},
                        .accumulates = true,
                        .panel_step = packed.step()});
      }
      if (later == 0) return;
      table.cell_gradient[cell]({.rows = share.rows,
                                 .units = share.units,
                                 .hidden = width,
                                 .from_input = at(from_input, later - 1, share),
                                 .from_state = at(from_state, later - 1, share),
                                 .kept = at(kept, later - 1, share),
                                 .before = at(carried, later - 1, share),
                                 .c = at(carried, later, share),
                                 .h = at(of_h, later, share),
                                 .grad_c = at(of_carried, later, share),
                                 .grad_before = at(of_carried, later - 1, share)});
    });
    return {from_input, from_state};
  }
};

/// Takes the gates, the weight, h, and then an LSTM's c or a GRU's bias. The residuals are a Recurrence.
struct Recurrent {
  static constexpr size_t kValueCount = 3;
  kinds::Fused kind;
  Cell cell;

  std::array<Tensor, 3> run(const Tensor& gates, const Tensor& weight, const Tensor& h, const Tensor& last) const {
    const bool has_c = cell == Cell::Lstm;
    const Recurrence all{cell, allocate(gates.shape().with(2, 4 * h.size(1)), gates.dtype()),
                         allocate({has_c ? 2 : 1, gates.size(0) + 1, h.size(0), h.size(1)}, gates.dtype())};
    copy_into(all.states[{0, 0}], h);
    if (has_c) copy_into(all.states[{1, 0}], last);
    all.forward(row_major(gates), weight, has_c || !last.defined() ? Tensor() : row_major(last));
    return {alias(all.states[{Slice(), Slice(1)}]), all.kept, all.states};
  }
  void backward(ReverseStep& step) const {
    const Recurrence all{cell, step.value(1), step.value(2)};
    const Tensor slopes = allocate_as(all.states, all.states.dtype());
    slopes[{Slice(), 0}].zero_();
    copy_into(slopes[{Slice(), Slice(1)}], step.grad());
    const auto [from_input, from_state] = all.backward(step.input(1), slopes);
    if (step.needs(1))
      step.give(1, matmul(all.states[{0, Slice(0, -1)}].flatten(0, 1).mT(), from_state.flatten(0, 1)).mT());
    step.give(0, from_input);
    step.give(2, slopes[{0, 0}]);
    step.give(3, cell == Cell::Lstm ? slopes[{1, 0}] : from_state);
  }
  Tensor composed(const Tensor& all_gates, const Tensor& weight, const Tensor& h, const Tensor& last) const {
    Tensors hs = {h};
    Tensors cs = {last};
    for (const Tensor& from_input : unbind(all_gates)) {
      if (cell == Cell::Lstm) {
        const Tensors gates = chunk(from_input + linear(hs.back(), weight), 4, 1);
        cs.push_back(sigmoid(gates[1]) * cs.back() + sigmoid(gates[0]) * tanh(gates[2]));
        hs.push_back(sigmoid(gates[3]) * tanh(cs.back()));
      } else {
        const auto [x, state] = std::pair(chunk(from_input, 3, 1), chunk(linear(hs.back(), weight, last), 3, 1));
        const Tensor candidate = tanh(x[2] + sigmoid(x[0] + state[0]) * state[2]);
        hs.push_back(candidate + sigmoid(x[1] + state[1]) * (hs.back() - candidate));
      }
    }
    return (cell == Cell::Lstm ? stack({stack(hs), stack(cs)}) : stack(hs).unsqueeze(0))[{Slice(), Slice(1)}];
  }
  Values batch(const BatchStep& step) const {
    const bool has_c = cell == Cell::Lstm;
    if (step.is_mapped[1] != 0 || (!has_c && step.is_mapped[3] != 0)) return {};
    return {step.unfolded(dispatch(*this, step.folded(0, 1), step.inputs[1], step.folded(2, 0),
                                   has_c ? step.folded(3, 0) : step.inputs[3]),
                          2)};
  }
  auto attributes() const { return std::tie(cell); }
};

Tensor recur(const char* name, Cell cell, const Input& gates, const Tensor& weight, const Tensor& h,
             const Tensor& last) {
  const OpScope scope(name, gates.where);
  require(gates.dim() == 3 && gates.size(0) > 0 && gates.size(2) > 0 && h.dim() == 2 && gates.size(1) == h.size(0) &&
              gates.size(2) == (cell == Cell::Lstm ? 4 : 3) * h.size(1) &&
              weight.shape() == Shape(gates.size(2), h.size(1)),
          "gates of shape {}, a weight of {} and a state of {} do not fit", gates.shape(), weight.shape(), h.shape());
  if (const Shape wanted = cell == Cell::Lstm ? h.shape() : Shape(gates.size(2));
      cell == Cell::Lstm || last.defined()) {
    require(last.shape() == wanted, "{} has the shape {}, not {}", cell == Cell::Lstm ? "c" : "the bias", last.shape(),
            wanted);
  }
  for (const Tensor* other : {&weight, &h, &last}) require_same_floating(gates, *other);
  const Recurrent op{name, cell};
  return gates.numel() == 0 ? op.composed(gates, weight, h, last) : dispatch(op, gates, weight, h, last);
}

}  // namespace

Tensor lstm_recurrence(const Input& gates, const Tensor& weight, const Tensor& h, const Tensor& c) {
  return recur("lstm_recurrence", Cell::Lstm, gates, weight, h, c);
}

Tensor gru_recurrence(const Input& gates, const Tensor& weight, const Tensor& h, const Tensor& bias) {
  const OpScope scope("gru_recurrence", gates.where);
  return recur("gru_recurrence", Cell::Gru, gates, weight, h, bias).squeeze(0);
}

}  // namespace backtape
