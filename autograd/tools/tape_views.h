#pragma once

// The ops that led to a value, for people to read.

#include <backtape/autograd/tensor.h>

namespace backtape {

/// A row for each op and leaf, in the order that they ran: its inputs, result and caller.
std::string tape_table(const Tensor& value);

/// The same as a graph, for `dot -Tsvg`.
std::string tape_graphviz(const Tensor& value);

/// Rows in columns of even width. Those from `first_right` on are aligned to the right.
std::string format_table(const std::vector<std::vector<std::string>>& rows, std::size_t first_right);

}  // namespace backtape
