#include <backtape/autograd/ops.h>
#include <backtape/data/formats/cells.h>
#include <backtape/data/formats/labels.h>
#include <backtape/data/formats/text.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

namespace backtape::data {
namespace {

Labels text_labels(const Tensor& rows) {
  std::vector<std::string> names;
  for (int64_t i = 0; i < rows.size(0); ++i) {
    const std::string_view row(rows.data_ptr<char>() + i * rows.size(1), rows.size(1));
    names.push_back(tidied(row.substr(0, row.find('\0'))));
  }
  const std::vector<std::string> classes = sorted_classes(names);
  require(classes.size() <= kMaxClasses, "there are more than {} classes", kMaxClasses);
  return renumbered({arange(rows.size(0)), names}, classes);
}

}  // namespace

Labels as_labels(const Tensor& array) {
  require((array.dim() == 1 || array.dim() == 2) && array.numel() > 0, "an array of shape {} does not hold labels",
          array.shape());
  if (array.dim() == 2 && array.dtype() == kUInt8 && array.size(1) > 1 && amin(select(array, 1, 0)).item() >= ' ')
    return text_labels(array.contiguous());
  Tensor values = array.dim() == 2 ? select(array, 1, 0) : array;
  if (array.dim() == 2 && array.size(1) > 1) {
    const bool is_one_hot = all(sum(array == 1, 1) == 1).item<bool>() && all(sum(array != 0, 1) == 1).item<bool>();
    require(is_one_hot || (array.size(1) == 8 && array.dtype() == kInt64),
            "labels of shape {} are neither one-hot rows nor QMNIST's eight columns", array.shape());
    if (is_one_hot) values = argmax(array, 1);
  }
  const Tensor whole = values.to(kInt64).contiguous();
  if (const Tensor wrong = nonzero(whole.to(values.dtype()) != values); wrong.numel() > 0) {
    const auto at = wrong[0].item<int64_t>();
    fail("the label of example {} is {}, which is not a whole number, and so no class", at + 1, values[at].item());
  }
  std::map<int64_t, int64_t> numbers;
  for (const int64_t value : whole.span<int64_t>()) {
    numbers.try_emplace(value);
    require(numbers.size() <= kMaxClasses, "there are more than {} classes", kMaxClasses);
  }
  Labels labels{empty(whole.shape(), kInt64)};
  for (auto& [value, number] : numbers) {
    number = std::ssize(labels.classes);
    labels.classes.push_back(std::to_string(value));
  }
  std::ranges::transform(whole.span<int64_t>(), labels.indices.mutable_data_ptr<int64_t>(),
                         [&](int64_t value) { return numbers[value]; });
  return labels;
}

Labels renumbered(const Labels& labels, const std::vector<std::string>& classes) {
  if (!labels.indices.defined() || labels.classes == classes) return {labels.indices, classes};
  std::map<std::string_view, int64_t> numbers;
  for (const std::string& name : classes) numbers.try_emplace(name, std::ssize(numbers));
  std::vector<int64_t> mapping;
  for (const std::string& name : labels.classes) mapping.push_back(numbers.contains(name) ? numbers[name] : -1);
  const Tensor indices = index_select(tensor(mapping), 0, labels.indices);
  if (amin(indices).item() < 0) {
    const auto at = argmin(indices).item<int64_t>();
    fail("example {} is of the class \"{}\", which is not among the {} known", at + 1,
         labels.classes[labels.indices[at].item<size_t>()], classes.size());
  }
  return {indices, classes};
}

std::vector<std::string> sorted_classes(std::vector<std::string> names) {
  std::ranges::sort(names, {}, [](const std::string& name) {
    int64_t value = 0;
    const bool is_text =
        std::from_chars(name.data(), name.data() + name.size(), value).ptr != name.data() + name.size();
    return std::tuple(is_text, is_text ? 0 : value, std::string_view(name));
  });
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

std::string spelling_key(std::string_view name) {
  const auto number = parse_number(name);
  const bool is_whole = number && *number == std::floor(*number) && std::abs(*number) <= 0x1p53 &&
                        std::isalpha(static_cast<unsigned char>(name.back())) == 0;
  if (is_whole) return std::to_string(static_cast<int64_t>(*number));
  return name.size() > 1 ? folded(name) : std::string(name);
}

void respell(std::vector<std::string>& names, const std::vector<std::string>& known, std::vector<std::string>& notes) {
  if (names == known) return;
  std::multimap<std::string, std::string> spellings;
  for (const std::string& name : known) spellings.emplace(spelling_key(name), name);
  for (std::string& name : names) {
    const auto [same, end] = spellings.equal_range(spelling_key(name));
    if (std::distance(same, end) != 1 || same->second == name) continue;
    notes.push_back(fmt::format(R"(the class "{}" is taken for "{}")", name, same->second));
    name = same->second;
  }
}

}  // namespace backtape::data
