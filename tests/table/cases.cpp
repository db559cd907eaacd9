#include <algorithm>
#include <sstream>

#include "tests/table/table.h"

namespace backtape::table {

Tensor Draw::make(std::uint64_t seed, DType type) const {
  Generator generator;
  generator.set_state(seed);
  const Tensor values = rand(shape, kFloat64, generator) * (high - low) + low;
  if (kind == '?') return values > 0;
  return values.to(kind == '<' ? kInt64 : type).requires_grad_(kind == 'f');
}

std::vector<Draw> draws_for(const Row& row, Sizes sizes) {
  const auto size_of = [&](char letter) -> int64_t {
    if (std::isdigit(letter) != 0) return letter - '0';
    return letter == 'r' ? sizes.r : letter == 'c' ? sizes.c : sizes.k;
  };
  std::vector<Draw> draws;
  std::istringstream words(row.inputs);
  for (std::string word; words >> word;) {
    Draw& draw = draws.emplace_back();
    const size_t mark = std::min(word.find_first_of("+~%?<"), word.size());
    for (const char letter : word.substr(0, mark)) {
      if (letter != '_') draw.shape.push_back(size_of(letter));
    }
    if (word[mark] == '+') draw.low = 0.3;
    if (word[mark] == '~') draw.low = -0.9, draw.high = 0.9;
    if (word[mark] == '%') draw = {draw.shape, 0.05, 0.95, '%'};
    if (word[mark] == '?') draw.kind = '?';
    if (word[mark] == '<') draw = {draw.shape, 0, static_cast<double>(size_of(word[mark + 1])), '<'};
  }
  return draws;
}

Sizes for_benchmark(const Row& row, Sizes sizes) {
  const auto elements = [&](int64_t side) { return draws_for(row, {side, side, side})[0].shape.numel(); };
  if (elements(10) <= 200 || sizes.r < 10) return sizes;
  int64_t side = 4;
  while (elements(side) < sizes.r * sizes.c) ++side;
  return {side, side, side};
}

Tensors make_inputs(const std::vector<Draw>& draws, DType type) {
  Tensors inputs;
  for (const Draw& draw : draws) inputs.push_back(draw.make(inputs.size() + 1, type));
  return inputs;
}

std::vector<Case> cases_of(const Row& row) {
  std::vector<Case> cases;
  const auto add = [&](const char* name, Sizes sizes) -> std::vector<Draw>& {
    return cases.emplace_back(Case{name, draws_for(row, sizes)}).draws;
  };
  const Sizes small{3, 5, 4};
  add("small", small);
  add("ones", {1, 1, 1});
  add("under_a_vector", {9, 7, 3});
  add("whole_vectors", {8, 16, 8});
  add("over_vectors", {5, 33, 17});
  add("empty", {0, 5, 4});
  for (Draw& draw : add("scalar", small)) draw.shape = {};
  if (cases[0].draws.size() > 1) {
    for (const size_t input : {0, 1}) {
      Shape& shape = add(input == 0 ? "broadcast_first" : "broadcast_second", small)[input].shape;
      if (!shape.empty()) shape[input == 0 ? shape.size() - 1 : 0] = 1;
    }
    for (int64_t& size : add("mismatched", small)[1].shape) size += 2;
  }
  // Images have more axes, so they get shorter ones.
  const bool has_images = std::ranges::count_if(row.inputs.substr(0, row.inputs.find(' ')), ::isalnum) > 2;
  add("large", has_images ? Sizes{21, 37, 19} : Sizes{131, 401, 67});
  return cases;
}

}  // namespace backtape::table
