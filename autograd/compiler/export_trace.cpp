#include <backtape/autograd/compiler/tracer.h>
#include <backtape/autograd/ops/raw.h>

namespace backtape::detail {
namespace {

class ExportTrace final : public Trace {
 public:
  struct Derived {
    Tensor handle;
    ValueId id;
  };
  /// Those that ops have made, by their handles.
  using Constants = std::unordered_map<const void*, Derived>;

  ExportTrace(Traced& result, GeneratorWatch& generators, Location caller, std::function<bool(const Primitive&)> keeps,
              Constants& constants)
      : Trace("export", result, generators, caller), keeps_(std::move(keeps)), derived_(constants) {}

  Values apply(const Primitive& op, Inputs inputs) override {
    if (is_composed(op)) return {};
    Values values = Trace::apply(op, inputs);
    // A user's `record` adds a rule to values that are there already.
    if (op.category() != Category::Other || program_.operation_of(program_.steps.back()).is_comparable) return values;
    for (const Tensor& value : values) {
      const auto same = std::ranges::find_if(inputs, [&](const Tensor* x) { return share_storage(*x, value); });
      if (same != inputs.end()) value.impl().wrapper->id = id_of(**same);
    }
    return values;
  }

  Values pass_on(const Primitive& op, Inputs inputs) override {
    if (is_composed(op)) return {};
    // A table that is filled element by element would be copied as often.
    const auto is_being_filled = [&](const Tensor* x) {
      return x->defined() && version_of(*x) > 0 && !derived_.contains(x->id());
    };
    if (std::ranges::any_of(inputs, is_being_filled)) return op.dispatch(inputs);
    pool::Vector<ValueId> operands;
    for (const Tensor* x : inputs) operands.push_back(id_of(*x));
    Values values = op.dispatch(inputs);
    writer_.add_step(writer_.add_operation(op), operands, values.size(), where);
    for (const Tensor& value : values) {
      const ValueId id = writer_.add_value(value);
      if (!value.defined()) continue;
      writer_.set_constant(id, snapshot(value));
      derived_.insert_or_assign(value.id(), Derived{value, id});
    }
    return values;
  }

  bool write_outside(const Tensor& target, const Tensor& values) override {
    if (Trace::write_outside(target, values)) return true;
    // A write to a large part of a constant, as in making a mask, is listed as the op that would give the result.
    const Tensor base = base_of(target);
    if (follows(base) || follows(values) || target.numel() < std::max<int64_t>(base.numel() / 8, 2)) {
      derived_.erase(base.id());
      return false;
    }
    const Tensor result = target.impl().base ? overwritten(base, Region::of(target, base), values)
                                             : values.to(base.dtype()).expand(base.shape());
    derived_.insert_or_assign(base.id(), Derived{base, id_of(result)});
    return false;
  }

 private:
  bool is_composed(const Primitive& op) const { return op.category() == Category::Fused && !keeps_(op); }

  ValueId id_of_constant(const Tensor& x) override {
    if (const auto found = derived_.find(x.id()); found != derived_.end()) {
      // It may have been written to since, through another view or a pointer.
      if (are_identical(row_major(x), row_major(*program_.constant_of(found->second.id)))) return found->second.id;
      derived_.erase(found);
    }
    return Trace::id_of_constant(x);
  }

  std::function<bool(const Primitive&)> keeps_;
  Constants& derived_;
};

}  // namespace

Traced trace_for_export(const ListFunction& function, const Tensors& samples, Location where,
                        const std::function<bool(const Primitive&)>& keeps) {
  // A constant may come to wrap a value, and so to hold the tracer.
  ExportTrace::Constants constants;
  return trace_with([&](auto&... parts) { return std::make_shared<ExportTrace>(parts..., where, keeps, constants); },
                    function, samples, {});
}

bool is_exporting() {
  Trace* tracer = innermost_trace();
  while (tracer != nullptr && dynamic_cast<ExportTrace*>(tracer) == nullptr) tracer = innermost_trace(tracer->outer);
  return tracer != nullptr;
}

}  // namespace backtape::detail
