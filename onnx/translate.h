#pragma once

#include <backtape/onnx/probes.h>
#include <backtape/onnx/rules.h>

namespace backtape::onnx {

/// Walks the probes side by side, adds their steps to the graph, and returns their first `count` outputs.
std::vector<Operand> translate(const std::vector<Probe>& probes, Graph& graph, const Values& inputs, std::size_t count);

}  // namespace backtape::onnx
