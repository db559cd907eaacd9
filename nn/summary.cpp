#include <backtape/nn/module.h>

#include <algorithm>
#include <array>

namespace backtape::nn {

std::string summary(const Module& model) {
  std::map<std::string, std::pair<std::string, int64_t>> owned;  // shapes and count, by the owner's path
  int64_t total = 0;
  int64_t trainable = 0;
  for (const auto& [name, parameter] : model.named_parameters()) {
    const size_t dot = name.rfind('.');
    auto& [shapes, count] = owned[dot == std::string::npos ? "" : name.substr(0, dot)];
    shapes += fmt::format("{}{} {}", shapes.empty() ? "" : ", ", name.substr(dot + 1), parameter.shape());
    count += parameter.numel();
    total += parameter.numel();
    if (parameter.requires_grad()) trainable += parameter.numel();
  }
  std::vector<std::array<std::string, 4>> rows = {{"Path", "Module", "Parameters", "Count"}};
  for (const auto& [path, module] : model.named_modules()) {
    const auto& [shapes, count] = owned[path];
    rows.push_back({path, module->describe(), shapes, count == 0 ? "" : std::to_string(count)});
  }
  std::array<size_t, 4> widths{};
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    text += fmt::format("{:{}}  {:{}}  {:{}}  {:>{}}", row[0], widths[0], row[1], widths[1], row[2], widths[2], row[3], widths[3]);
    text.replace(text.find_last_not_of(' ') + 1, std::string::npos, "\n");
  }
  return text + fmt::format("{} parameters, {} of them trainable\n", total, trainable);
}

}  // namespace backtape::nn
