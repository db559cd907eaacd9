// Whole arrays of derivatives, from a batch of unit vectors.

#include <backtape/autograd/entry.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/transforms/functional.h>
#include <backtape/autograd/transforms/lists.h>
#include <backtape/autograd/transforms/recorded_call.h>

namespace backtape {
namespace {

using namespace detail;

int64_t numel_of(const Tensors& tensors) {
  int64_t count = 0;
  for (const Tensor& x : tensors) count += x.numel();
  return count;
}

/// Some of the unit vectors over all the elements of `models`, on a first axis.
Tensors unit_vectors(const Tensors& models, int64_t first, int64_t count) {
  const Tensor numbers = arange(first, first + count).unsqueeze(1);
  Tensors units;
  for (int64_t start = 0; const Tensor& model : models) {
    const Tensor places = arange(start, start + model.numel());
    units.push_back((numbers == places).to(std::max(model.dtype(), kFloat32)).reshape(joined({count}, model.shape())));
    start += model.numel();
  }
  return units;
}

enum class Pace : std::uint8_t { Batched, OneByOne };

/// Each output of a linear map for every unit vector, on a first axis. There must be at least one.
Tensors for_unit_vectors(const ListFunction& map, const Tensors& models, Pace pace, Location where) {
  // A first batch shows how many more fit into a bounded memory. A trace takes them all, to be one program.
  constexpr int64_t kLeastBatch = 16;
  constexpr int64_t kMostElements = int64_t{1} << 25;
  const int64_t total = numel_of(models);
  std::vector<Tensors> parts;
  for (int64_t first = 0, count = pace == Pace::OneByOne ? 1 : is_tracing() ? total : kLeastBatch; first < total;) {
    count = std::min(count, total - first);
    Tensors units = unit_vectors(models, first, count);
    first += count;
    Tensors images;
    if (pace == Pace::Batched) {
      int64_t work = 0;
      images = map_first_axis(map, units, std::vector<std::uint8_t>(units.size(), 1), Transform::Type::Directions,
                              where, &work);
      count = std::max(kLeastBatch, kMostElements / (work + total));
    } else {
      for (Tensor& unit : units) unit = unit[0];
      for (const Tensor& image : map(units)) images.push_back(image.unsqueeze(0));
    }
    parts.resize(images.size());
    for (size_t i = 0; i < images.size(); ++i) parts[i].push_back(images[i]);
  }
  Tensors wholes;
  for (const Tensors& own : parts) wholes.push_back(own.size() == 1 ? own[0] : cat(own));
  return wholes;
}

/// An output's block for each input, from its images of their unit vectors.
Tensors blocks_from_columns(const Tensor& columns, const Tensors& inputs) {
  const Shape output = columns.shape().without(0);
  const Tensor matrix = columns.reshape({columns.size(0), output.numel()}).mT();
  Tensors blocks;
  for (int64_t start = 0; const Tensor& x : inputs) {
    blocks.push_back(
        slice(matrix, 1, start, start + x.numel()).contiguous().reshape(joined(output, x.shape())).to(x.dtype()));
    start += x.numel();
  }
  return blocks;
}

Tensors zero_blocks(const Tensor& output, const Tensors& inputs) {
  Tensors blocks;
  for (const Tensor& x : inputs) blocks.push_back(zeros(joined(output.shape(), x.shape()), x.dtype()));
  return blocks;
}

/// For each of the function's outputs.
std::vector<Tensors> by_forward_mode(const ListFunction& function, const Tensors& inputs, Location where) {
  std::vector<Tensors> blocks;
  if (numel_of(inputs) == 0) {
    for (const Tensor& output : function(inputs)) blocks.push_back(zero_blocks(output, inputs));
    return blocks;
  }
  const Generator at_first = default_generator();
  bool is_again = false;
  const auto tangents_for = [&](const Tensors& directions) {
    // Each batch must see the same function.
    const Override again(context.recomputing, is_again || is_recomputing());
    if (std::exchange(is_again, true)) default_generator() = at_first;
    auto [values, tangents] = push_forward(function, inputs, directions, where);
    for (size_t i = 0; i < values.size(); ++i)
      tangents[i] = tangents[i].defined() ? tangents[i] : zeros_like(values[i]);
    return tangents;
  };
  for (const Tensor& columns : for_unit_vectors(tangents_for, inputs, Pace::Batched, where))
    blocks.push_back(blocks_from_columns(columns, inputs));
  return blocks;
}

/// A hook sees each gradient by itself, and may do anything with it.
bool has_hooks(const Tensor& output) {
  const auto is_hooked = [](const Edge& edge) {
    const GradState* const state = edge.entry ? edge.entry->outputs()[edge.output].state.get() : nullptr;
    return state != nullptr && !state->hooks.empty();
  };
  bool found = is_hooked(output.impl().edge);
  for_each_entry({&output.impl().edge, 1}, 0,
                 [&](Entry& entry) { found |= std::ranges::any_of(entry.inputs(), is_hooked); });
  return found;
}

Tensors by_rows(const RecordedCall& call, const Tensor& output, Location where) {
  if (output.numel() == 0 || !output.requires_grad()) return zero_blocks(output, call.inputs);
  const auto gradients_for = [&](const Tensors& upstream) { return call.pull_back({output}, call.inputs, upstream); };
  Tensors blocks;
  try {
    if (output.numel() > 1 && !has_hooks(output))
      blocks = for_unit_vectors(gradients_for, {output}, Pace::Batched, where);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a user's rule may read its gradient; any other fault recurs
  }
  if (blocks.empty()) blocks = for_unit_vectors(gradients_for, {output}, Pace::OneByOne, where);
  for (size_t i = 0; i < blocks.size(); ++i)
    blocks[i] = blocks[i].reshape(joined(output.shape(), call.inputs[i].shape())).contiguous();
  return blocks;
}

/// The backward pass gives uᵀJ, whose own backward pass by u gives J v. So the function need not run again.
Tensors by_columns(const RecordedCall& call, Location where) {
  const Tensor u = ones_like(call.output).requires_grad_();
  const Tensors gradients = call.recorded_gradients({u});
  const auto tangent_for = [&](const Tensors& directions) { return call.pull_back(gradients, {u}, directions); };
  return blocks_from_columns(for_unit_vectors(tangent_for, call.inputs, Pace::Batched, where)[0], call.inputs);
}

}  // namespace

Tensors jacfwd(const TensorFunction& function, const Tensors& inputs, Location where) {
  return by_forward_mode([&](const Tensors& at) { return Tensors{function(at)}; }, inputs, where)[0];
}

Tensors jacrev(const TensorFunction& function, const Tensors& inputs, Location where) {
  const RecordedCall call(function, inputs);
  return by_rows(call, call.output, where);
}

Tensors jacobian(const TensorFunction& function, const Tensors& inputs, Location where) {
  const RecordedCall call(function, inputs);
  const int64_t columns = numel_of(inputs);
  try {
    // Columns take a second pass.
    if (columns > 0 && 2 * columns < call.output.numel() && call.output.requires_grad() && !has_hooks(call.output))
      return by_columns(call, where);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a user's rule may serve reverse mode alone
  }
  return by_rows(call, call.output, where);
}

std::vector<Tensors> hessian(const TensorFunction& function, const Tensors& inputs, Location where) {
  try {
    const auto gradients = [&](const Tensors& at) {
      Tensors all = RecordedCall(function, at).value_and_gradients("hessian");
      return all.erase(all.begin()), all;
    };
    return by_forward_mode(gradients, inputs, where);
  } catch (const DerivativeError&) {
    // A user's rule may be made of other ops of their own, whose rules only reverse mode can run.
    const RecordedCall call(function, inputs);
    std::vector<Tensors> blocks;
    for (const Tensor& gradient : call.recorded_gradients()) blocks.push_back(by_rows(call, gradient, where));
    return blocks;
  }
}

Tensor jacfwd(const TensorFunction& function, const Tensor& input, Location where) {
  return jacfwd(function, Tensors{input}, where)[0];
}
Tensor jacrev(const TensorFunction& function, const Tensor& input, Location where) {
  return jacrev(function, Tensors{input}, where)[0];
}
Tensor jacobian(const TensorFunction& function, const Tensor& input, Location where) {
  return jacobian(function, Tensors{input}, where)[0];
}
Tensor hessian(const TensorFunction& function, const Tensor& input, Location where) {
  return hessian(function, Tensors{input}, where)[0][0];
}

}  // namespace backtape
