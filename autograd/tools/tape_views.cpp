#include <backtape/autograd/entry.h>
#include <backtape/autograd/tools/tape_views.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_map>

namespace backtape {
namespace {

using detail::Entry;

std::string results_of(Entry& entry) {
  const auto outputs = entry.outputs();
  const std::string more = outputs.size() > 1 ? fmt::format(" and {} more", outputs.size() - 1) : "";
  return fmt::format("{} {}{}", outputs[0].dtype, outputs[0].shape, more);
}

std::string escaped_for_dot(std::string_view text) {
  std::string escaped;
  for (const char letter : text) escaped += (letter == '"' || letter == '\\' ? "\\" : "") + std::string(1, letter);
  return escaped;
}

/// Calls `visit(entry, its number, its inputs' numbers)`; an input that needs no gradient has none.
void for_each_numbered_entry(const Tensor& value, const auto& visit) {
  std::unordered_map<const Entry*, size_t> numbers;
  for (Entry* entry : detail::entries_of(value)) {
    std::vector<std::string> inputs;
    for (const detail::Edge& edge : entry->inputs())
      inputs.push_back(edge.entry ? std::to_string(numbers[edge.entry.get()]) : "-");
    visit(*entry, numbers.emplace(entry, numbers.size()).first->second, inputs);
  }
}

}  // namespace

std::string format_table(const std::vector<std::vector<std::string>>& rows, size_t first_right) {
  std::vector<size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      text += i < first_right ? fmt::format("{:<{}}  ", row[i], widths[i]) : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    text.replace(text.find_last_not_of(' ') + 1, std::string::npos, "\n");
  }
  return text;
}

std::string tape_table(const Tensor& value) {
  std::vector<std::vector<std::string>> rows = {{"#", "Op", "Inputs", "Result", "Called at"}};
  for_each_numbered_entry(value, [&](Entry& entry, size_t number, const auto& inputs) {
    rows.push_back({std::to_string(number), entry.name, fmt::format("{}", fmt::join(inputs, " ")), results_of(entry),
                    to_string(entry.where)});
  });
  return format_table(rows, rows[0].size());
}

std::string tape_graphviz(const Tensor& value) {
  std::string text = "digraph tape {\n  node [shape=box, fontname=\"sans-serif\"];\n";
  for_each_numbered_entry(value, [&](Entry& entry, size_t number, const auto& inputs) {
    text += fmt::format("  {} [label=\"{}\\n{}\", tooltip=\"{}\"{}];\n", number, escaped_for_dot(entry.name),
                        results_of(entry), escaped_for_dot(to_string(entry.where)),
                        entry.is_leaf() ? ", style=filled" : "");
    for (const std::string& input : inputs) {
      if (input != "-") text += fmt::format("  {} -> {};\n", input, number);
    }
  });
  return text + "}\n";
}

}  // namespace backtape
