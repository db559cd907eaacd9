#include <backtape/onnx/rules.h>

#include <cmath>

namespace backtape::onnx {

const Call* Operand::made_by(std::string_view primitive) const {
  return source != nullptr && source->primitive == primitive ? source : nullptr;
}

SampledShape Call::sampled_list() {
  SampledShape items;
  for (const Samples* item = &samples(); !std::isinf((*item)[0]); item = &samples()) items.push_back(*item);
  return items;
}

Ints Call::list() {
  Ints items;
  for (const Samples& item : sampled_list()) items.push_back(static_cast<int64_t>(fixed(item)));
  return items;
}

const Rule* rule_for(std::string_view primitive) {
  static const Rules rules = [] {
    Rules all;
    for (const auto family :
         {elementwise_rules, reduction_rules, view_rules, index_rules, layer_rules, recurrent_rules})
      all.merge(family());
    return all;
  }();
  const auto found = rules.find(primitive);
  return found == rules.end() ? nullptr : &found->second;
}

bool has_own_op(const detail::Primitive& op) {
  detail::Attributes attributes;
  op.append_attributes(attributes);
  const std::string_view name = op.kind().name;
  if (name == "layer_norm") return attributes[1] != 0;  // or it is an RMS norm
  if (name == "batch_norm") return attributes[0] == 0;  // or it takes the batch's own statistics
  return rule_for(name) != nullptr;
}

void refuse(std::string_view what) { fail("{} has no counterpart in ONNX", what); }

}  // namespace backtape::onnx
