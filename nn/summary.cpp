#include <backtape/autograd/tools/tape_views.h>
#include <backtape/nn/module.h>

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
  std::vector<std::vector<std::string>> rows = {{"Path", "Module", "Parameters", "Count"}};
  for (const auto& [path, module] : model.named_modules()) {
    const auto& [shapes, count] = owned[path];
    rows.push_back({path, module->describe(), shapes, count == 0 ? "" : std::to_string(count)});
  }
  return format_table(rows, 3) + fmt::format("{} parameters, {} of them trainable\n", total, trainable);
}

}  // namespace backtape::nn
