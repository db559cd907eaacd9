// A tensor looks like one example, and wraps all of them, on its first axis. Each primitive gives its own rule.

#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/transforms/lists.h>
#include <backtape/autograd/transforms/vmap.h>

#include <set>

namespace backtape::detail {
namespace {

class Batching final : public Transform {
 public:
  Batching(int64_t size, Type of_type, Location caller) : Transform("vmap", of_type, caller), size(size) {}

  Values apply(const Primitive& op, Inputs wrapped) override {
    Values inputs;
    pool::Vector<std::uint8_t> is_mapped;
    inputs.reserve(wrapped.size());
    for (const Tensor* x : wrapped) {
      const Wrapper* const wrapper = unwrap(*x);
      inputs.push_back(wrapper != nullptr ? wrapper->value : *x);
      is_mapped.push_back(static_cast<std::uint8_t>(wrapper != nullptr));
    }
    Values values = op.batch({op, size, inputs, is_mapped});
    for (Tensor& value : values) {
      if (!value.defined() || value.dim() == 0) continue;  // a residual may be the same for all examples
      value = example_of(value.size(0) == size ? std::move(value) : value.expand(value.shape().with(0, size)));
      work += value.numel();
    }
    return values;
  }

  Tensor example_of(Tensor batch) const {
    Tensor first = alias(batch, batch.shape().without(0), batch.strides().without(0));
    return wrap(std::move(first), std::move(batch));
  }

  const int64_t size;
  int64_t work = 0;
};

/// The history of an argument, which is that of x[i] in a loop.
struct SelectExample {
  static constexpr kinds::Other kind{"vmap"};
  std::shared_ptr<const Batching> batching;

  static Tensor run(const Tensor& x) { return select(x, 0, 0); }
  void backward(ReverseStep& step) const {
    const Tensor number = batching->example_of(arange(batching->size).unsqueeze(1));
    step.give(0, index_add(lazy_zeros(step.input_shape(0), step.grad().dtype()), 0, number, step.grad().unsqueeze(0)));
  }
};

/// The function's outputs as it left them, with a note of which are mapped.
struct Mapped {
  Tensors outputs;
  std::vector<bool> is_mapped;
  int64_t work = 0;
};

Mapped call_on_batch(const ListFunction& function, Tensors inputs, std::span<const std::uint8_t> is_mapped,
                     Transform::Type type, Location where) {
  const int64_t size = inputs[std::ranges::find(is_mapped, 1) - is_mapped.begin()].size(0);
  const auto batching = std::make_shared<Batching>(size, type, where);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_mapped[i] == 0 || !inputs[i].defined()) continue;
    with_caller("vmap", where, [&] {
      const Tensor batch = inputs[i].reshape(inputs[i].shape());  // an op refuses a tensor that is outdated
      inputs[i] = batching->example_of(batch);
      PrimitiveOf<SelectExample, 1>({batching}).record(std::array{&batch}, {&inputs[i], 1});
    });
  }
  Mapped result;
  {
    const Transform::Scope running(*batching);
    result.outputs = function(inputs);
    with_caller("vmap", where, [&] {
      for (Tensor& output : result.outputs) output = output.defined() ? output.reshape(output.shape()) : output;
    });
  }
  const OpScope scope("vmap", where);
  result.work = batching->work;
  std::set<std::uint64_t> storages;
  for (Tensor& output : result.outputs) {
    const Wrapper* const wrapper = batching->unwrap(output);
    result.is_mapped.push_back(wrapper != nullptr);
    if (wrapper == nullptr) continue;
    output = Tensor(wrapper->value);
    // As from `stack`, each output has memory of its own.
    const bool is_own = batching->made(output) && is_dense(output) && storages.insert(output.impl().storage->id).second;
    if (!is_own) output = output.clone();
  }
  return result;
}

Tensor repeated(const Tensor& x, int64_t size) { return x.expand(x.shape().inserted(0, size)).clone(); }

/// Moves each mapped axis to the front, and returns their size.
int64_t gather_inputs(std::span<const std::span<const Tensor>> arguments, const MappedAxes& in_dims, Tensors& inputs,
                      std::vector<std::uint8_t>& is_mapped) {
  require(in_dims.fits(arguments.size()), "in_dims must have one item for each of the {} arguments", arguments.size());
  std::optional<int64_t> size;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for (const Tensor& x : arguments[i]) {
      const std::optional<int64_t> axis = x.defined() ? in_dims[i] : std::nullopt;
      is_mapped.push_back(static_cast<std::uint8_t>(axis.has_value()));
      if (!axis) {
        inputs.push_back(x);
        continue;
      }
      require(x.dim() > 0, "argument {} has no axes to map; give None for it in in_dims", i);
      inputs.push_back(moved_axis(x, wrap_axis(*axis, x.shape()), 0));
      require(size.value_or(inputs.back().size(0)) == inputs.back().size(0),
              "argument {} of shape {} has {} examples, and an earlier one has {}; give None in in_dims for what they "
              "share",
              i, x.shape(), inputs.back().size(0), size.value_or(0));
      size = inputs.back().size(0);
    }
  }
  require(size.has_value(), "no tensor is mapped");
  return size.value_or(0);
}

}  // namespace

Tensors map_first_axis(const ListFunction& function, const Tensors& inputs, std::span<const std::uint8_t> is_mapped,
                       Transform::Type type, Location where, int64_t* work) {
  const int64_t size = inputs[std::ranges::find(is_mapped, 1) - is_mapped.begin()].size(0);
  Mapped result = call_on_batch(function, inputs, is_mapped, type, where);
  if (work != nullptr) *work = result.work;
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    if (!result.is_mapped[i] && result.outputs[i].defined()) result.outputs[i] = repeated(result.outputs[i], size);
  }
  return result.outputs;
}

Tensors map_examples(const ListFunction& function, std::span<const std::span<const Tensor>> arguments,
                     const VmapOptions& options, Location where) {
  Tensors inputs;
  std::vector<std::uint8_t> is_mapped;
  int64_t size = 0;
  with_caller("vmap", where, [&] {
    require(options.chunk_size >= 0, "chunk_size is {}", options.chunk_size);
    size = gather_inputs(arguments, options.in_dims, inputs, is_mapped);
  });
  const int64_t chunk_size = options.chunk_size > 0 ? options.chunk_size : std::max<int64_t>(size, 1);
  std::vector<Tensors> chunks;  // of each output
  for (int64_t first = 0; first == 0 || first < size; first += chunk_size) {
    const int64_t count = std::min(chunk_size, size - first);
    Tensors part = inputs;
    for (size_t i = 0; i < part.size(); ++i) {
      if (is_mapped[i] == 0 || (count == size && size > 0)) continue;
      // If there are no examples, one of zeros shows the outputs' shapes.
      part[i] = size > 0 ? slice({part[i], where}, 0, first, first + count)
                         : cat({part[i], zeros(part[i].shape().with(0, 1), part[i].dtype())});
    }
    const auto [outputs, are_mapped, work] = call_on_batch(function, part, is_mapped, Transform::Type::Examples, where);
    const OpScope scope("vmap", where);
    require(first == 0 || outputs.size() == chunks.size(), "the function gave {} tensors, and then {}", chunks.size(),
            outputs.size());
    require(options.out_dims.fits(outputs.size()), "out_dims must have one item for each of the {} outputs",
            outputs.size());
    chunks.resize(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      const bool is_shared = !options.out_dims[i] || !outputs[i].defined();
      require(!is_shared || !are_mapped[i], "output {} differs between the examples, and out_dims has None for it", i);
      if (is_shared) {
        chunks[i] = {outputs[i]};
      } else {
        chunks[i].push_back(!are_mapped[i] ? repeated(outputs[i], count)
                            : size > 0     ? outputs[i]
                                           : slice(outputs[i], 0, 0, 0));
      }
    }
  }
  const OpScope scope("vmap", where);
  Tensors outputs;
  for (Tensors& parts : chunks) {
    Tensor whole = parts.size() == 1 ? parts[0] : cat(parts);
    parts.clear();
    const std::optional<Axis> axis = options.out_dims[outputs.size()];
    outputs.push_back(axis && whole.defined() ? moved_axis(whole, 0, wrap_axis(*axis, whole.shape())) : whole);
  }
  return outputs;
}

}  // namespace backtape::detail
