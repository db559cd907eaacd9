// Prints the table as lines of JSON for the scripts that run PyTorch: every case, or with three
// arguments every row at the sizes r, c and k.

#include <fmt/ranges.h>

#include "tests/table/table.h"

int main(int argc, char** argv) {
  using namespace backtape::table;
  for (const Row& row : rows()) {
    std::vector<Case> cases = cases_of(row);
    if (argc == 4)
      cases = {
          {"given", draws_for(row, for_benchmark(row, {std::atol(argv[1]), std::atol(argv[2]), std::atol(argv[3])}))}};
    for (const auto& [name, draws] : cases) {
      std::vector<std::string> inputs;
      for (const Draw& draw : draws)
        inputs.push_back(fmt::format(R"([{}, {}, {}, "{}"])", draw.shape, draw.low, draw.high, draw.kind));
      fmt::print(R"({{"op": "{}", "case": "{}", "torch": "{}", "inputs": [{}]}}{})", row.name, name, row.torch,
                 fmt::join(inputs, ", "), '\n');
    }
  }
}
