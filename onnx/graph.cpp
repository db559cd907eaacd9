#include <backtape/autograd/ops.h>
#include <backtape/data/files.h>
#include <backtape/onnx/graph.h>

#include <onnx/checker.h>

#include <numeric>
#include <set>

namespace backtape::onnx {
namespace {

namespace proto = ::onnx;

// The newest that ONNX 1.12 knows. They do not follow the library's version, so that every build writes the same file.
constexpr int kOpset = 17;
constexpr int kFormatVersion = 8;

proto::TensorProto::DataType code_of(DType type) {
  using Code = proto::TensorProto;
  return std::array{Code::BOOL, Code::UINT8, Code::INT64, Code::FLOAT, Code::DOUBLE}[static_cast<size_t>(type)];
}

proto::TypeProto::Tensor& declare(proto::ValueInfoProto& info, const std::string& name, DType type) {
  info.set_name(name);
  info.mutable_type()->mutable_tensor_type()->set_elem_type(code_of(type));
  return *info.mutable_type()->mutable_tensor_type();
}

void set_shape(proto::TypeProto::Tensor& type, const std::vector<Dimension>& shape) {
  proto::TensorShapeProto& axes = *type.mutable_shape();
  for (const Dimension& given : shape) {
    proto::TensorShapeProto::Dimension& axis = *axes.add_dim();
    if (const auto* const size = std::get_if<int64_t>(&given)) {
      axis.set_dim_value(*size);
    } else if (!std::get<std::string>(given).empty()) {
      axis.set_dim_param(std::get<std::string>(given));
    }
  }
}

proto::AttributeProto& add_attribute(proto::NodeProto& node, const std::string& name,
                                     proto::AttributeProto::AttributeType type) {
  proto::AttributeProto& attribute = *node.add_attribute();
  attribute.set_name(name);
  attribute.set_type(type);
  return attribute;
}

void add_attributes(proto::NodeProto& node, const Attributes& attributes) {
  using Type = proto::AttributeProto;
  for (const auto& [name, value] : attributes) {
    if (const auto* const integer = std::get_if<int64_t>(&value)) {
      add_attribute(node, name, Type::INT).set_i(*integer);
    } else if (const auto* const real = std::get_if<double>(&value)) {
      add_attribute(node, name, Type::FLOAT).set_f(static_cast<float>(*real));
    } else if (const auto* const text = std::get_if<std::string>(&value)) {
      add_attribute(node, name, Type::STRING).set_s(*text);
    } else {
      add_attribute(node, name, Type::INTS)
          .mutable_ints()
          ->Add(std::get<Ints>(value).begin(), std::get<Ints>(value).end());
    }
  }
}

/// Drops the nodes that lead to none of the needed values, and adds what the others read to those.
void prune(proto::GraphProto& graph, std::set<std::string>& needed) {
  auto& nodes = *graph.mutable_node();
  int first_kept = nodes.size();
  for (int i = nodes.size(); i-- > 0;) {
    if (std::ranges::none_of(nodes[i].output(), [&](const std::string& name) { return needed.contains(name); }))
      continue;
    needed.insert(nodes[i].input().begin(), nodes[i].input().end());
    for (const proto::AttributeProto& attribute : nodes[i].attribute()) {
      for (const proto::NodeProto& inner : attribute.g().node())
        needed.insert(inner.input().begin(), inner.input().end());
    }
    nodes.SwapElements(i, --first_kept);
  }
  nodes.DeleteSubrange(0, first_kept);
}

}  // namespace

struct Graph::Parts {
  std::string fresh_name(const std::string& stem, bool is_numbered = true) {
    std::string name = is_numbered ? "" : stem;
    while (name.empty() || !names.insert(name).second) name = fmt::format("{}_{}", stem, ++counts[stem]);
    return name;
  }

  proto::ModelProto model;
  proto::GraphProto* current = model.mutable_graph();  // or a loop's body
  std::set<std::string> names;
  std::map<std::string, int> counts;
  std::map<std::string, Values> known;  // nodes and small constants, by their contents
  std::vector<std::pair<std::string, Tensor>> constants;
  std::map<std::string, std::string> final_names;  // of what nodes give
};

Graph::Graph(const std::vector<std::string>& reserved) : parts_(std::make_unique<Parts>()) {
  for (const std::string& name : reserved) {
    require(!name.empty() && parts_->names.insert(name).second,
            "each input and output needs a name of its own, and one is named \"{}\"", name);
  }
}

Graph::~Graph() = default;

Value Graph::input(const std::string& name, DType type, const std::vector<Dimension>& shape) {
  set_shape(declare(*parts_->current->add_input(), name, type), shape);
  return {this, name, type};
}

void Graph::output(const std::string& name, const Value& value, const std::vector<Dimension>& shape) {
  // A node's result takes the name. An input, a constant or an earlier output has one already.
  Value own = value;
  while (!parts_->final_names.contains(own.name) || parts_->final_names[own.name] != own.name)
    own = node("Identity", {own});
  parts_->final_names[own.name] = name;
  set_shape(declare(*parts_->current->add_output(), name, value.type), shape);
}

Value Graph::constant(const Tensor& values, const std::string& name) {
  const Tensor plain = values.detach();
  const auto added = [&] {
    parts_->constants.emplace_back(parts_->fresh_name(name.empty() ? "constant" : name, name.empty()), plain);
    return Value{this, parts_->constants.back().first, plain.dtype()};
  };
  if (!name.empty() || plain.numel() > 1024) return added();
  Values& same =
      parts_->known[fmt::format("{}{}", plain.dtype(), plain.shape()).append(data::bytes_of(plain.contiguous()))];
  if (same.empty()) same = {added()};
  return same[0];
}

Values Graph::add(const char* op, const Values& inputs, const Attributes& attributes, const std::vector<DType>& types) {
  proto::NodeProto fresh;
  fresh.set_op_type(op);
  for (const Value& input : inputs) fresh.add_input(input.name);
  add_attributes(fresh, attributes);
  Values& results = parts_->known[fresh.SerializeAsString()];
  if (!results.empty()) return results;
  for (const DType type : types) {
    const std::string name = parts_->fresh_name(op);
    results.push_back({this, name, type});
    fresh.add_output(name);
    parts_->final_names[name] = name;
  }
  fresh.set_name(results[0].name);
  *parts_->current->add_node() = std::move(fresh);
  return results;
}

Value Graph::scan(const Value& start, const Values& inputs, int64_t axis,
                  const std::function<Value(const Value& state, const Values& slices)>& body) {
  Values all = inputs;
  all.insert(all.begin(), start);
  proto::GraphProto step;
  step.set_name(parts_->fresh_name("step"));
  Values own;
  for (const Value& outer : all) {
    own.push_back({this, parts_->fresh_name("slice"), outer.type});
    declare(*step.add_input(), own.back().name, outer.type);
  }
  proto::GraphProto* const outer = std::exchange(parts_->current, &step);
  const Value state = body(own[0], {own.begin() + 1, own.end()});
  for (const Value& result : {state, node("Identity", {state})}) declare(*step.add_output(), result.name, result.type);
  parts_->current = outer;

  proto::NodeProto& loop = *outer->add_node();
  loop.set_op_type("Scan");
  for (const Value& input : all) loop.add_input(input.name);
  loop.add_output(parts_->fresh_name("Scan"));
  loop.add_output(parts_->fresh_name("Scan"));
  loop.set_name(loop.output(1));
  add_attributes(loop, {{"num_scan_inputs", std::ssize(inputs)},
                        {"scan_input_axes", Ints(inputs.size(), axis)},
                        {"scan_output_axes", Ints{axis}}});
  *add_attribute(loop, "body", proto::AttributeProto::GRAPH).mutable_g() = std::move(step);
  return {this, loop.output(1), start.type};
}

std::string Graph::finish(const std::map<std::string, std::string>& metadata) {
  proto::ModelProto& model = parts_->model;
  proto::GraphProto& graph = *model.mutable_graph();
  for (proto::NodeProto& each : *graph.mutable_node()) {
    for (auto* const names : {each.mutable_input(), each.mutable_output()}) {
      for (std::string& name : *names) name = parts_->final_names.contains(name) ? parts_->final_names[name] : name;
    }
  }
  std::set<std::string> needed;
  for (const proto::ValueInfoProto& result : graph.output()) needed.insert(result.name());
  prune(graph, needed);

  std::erase_if(parts_->constants, [&](const auto& named) { return !needed.contains(named.first); });
  auto bytes = static_cast<int64_t>(model.ByteSizeLong());
  for (const auto& [name, values] : parts_->constants) bytes += values.nbytes() + std::ssize(name) + 128;
  require(bytes < 2'140'000'000, "the weights take {} MB, and an ONNX file holds at most 2,140 MB", bytes / 1'000'000);
  for (const auto& [name, values] : parts_->constants) {
    proto::TensorProto& stored = *graph.add_initializer();
    stored.set_name(name);
    stored.set_data_type(code_of(values.dtype()));
    stored.mutable_dims()->Add(values.shape().begin(), values.shape().end());
    stored.set_raw_data(std::string(data::bytes_of(values.contiguous())));
  }

  graph.set_name("model");
  model.set_ir_version(kFormatVersion);
  model.add_opset_import()->set_version(kOpset);
  model.set_producer_name("backtape");
  model.set_producer_version(BACKTAPE_VERSION);
  for (const auto& [key, value] : metadata) {
    proto::StringStringEntryProto& entry = *model.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  try {
    proto::checker::check_model(model);
  } catch (const std::runtime_error& error) {
    fail("ONNX's checker refuses the graph: {}", error.what());
  }
  return model.SerializeAsString();
}

Value node(const char* op, const std::vector<Term>& inputs, const Attributes& attributes, std::optional<DType> type) {
  Value model;
  for (const Term& term : inputs) {
    const auto* const value = std::get_if<Value>(&term);
    if (value != nullptr && value->defined() && (!model.defined() || model.type == kBool)) model = *value;
  }
  require(model.defined(), "{} has no input", op);
  Values values;
  for (const Term& term : inputs) {
    if (const auto* const number = std::get_if<double>(&term)) {
      values.push_back(model.graph->constant(full({}, *number, model.type)));
    } else {
      values.push_back(term.index() == 0 ? std::get<Value>(term) : model.graph->constant(tensor(std::get<Ints>(term))));
    }
  }
  return model.graph->add(op, values, attributes, {type.value_or(model.type)})[0];
}

Value cast(const Value& x, DType type) {
  return !x.defined() || x.type == type ? x : node("Cast", {x}, {{"to", int64_t{code_of(type)}}}, type);
}

Value size_of(const Value& x, int64_t axis) {
  return node("Gather", {node("Shape", {x}, {}, kInt64), static_cast<double>(axis)});
}

Ints axes_from(int64_t first, int64_t last) {
  Ints axes(std::max<int64_t>(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace backtape::onnx
