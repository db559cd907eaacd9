// Each row of the op table, exported with r free, and then with every size free.

#include <set>
#include <sstream>

#include "tests/onnx/runtime.h"
#include "tests/table/table.h"

namespace backtape::table {
namespace {

const std::set<std::string> kWithoutCounterpart = {"lgamma",
                                                   "digamma",
                                                   "polygamma",
                                                   "erfinv",
                                                   "scatter_amax",
                                                   "cholesky",
                                                   "cholesky_batch",
                                                   "cholesky_solve",
                                                   "solve",
                                                   "solve_batch",
                                                   "solve_triangular",
                                                   "solve_triangular_options",
                                                   "inv",
                                                   "inv_batch",
                                                   "slogdet",
                                                   "qr",
                                                   "qr_wide",
                                                   "eigh",
                                                   "eigvalsh",
                                                   "svd",
                                                   "svd_wide",
                                                   "svdvals",
                                                   "pinv",
                                                   "lstsq",
                                                   "matrix_exp"};
const std::set<std::string> kSizedByValues = {"nonzero", "masked_select", "index_by_mask", "bincount"};
/// Their steps or windows follow the sizes in ways that export refuses.
const std::set<std::string> kNeedFixedR = {"adaptive_max_pool2d"};
const std::set<std::string> kNeedFixedCAndK = {"split", "conv2d_depthwise", "adaptive_avg_pool2d", "instance_norm"};

/// Frees the axes with the given letters, and fixes all others.
onnx::Options freeing(const Row& row, std::string_view letters) {
  onnx::Options options;
  std::istringstream words(row.inputs);
  for (std::string word; words >> word;) {
    const std::string& input = options.input_names.emplace_back(fmt::format("x{}", options.input_names.size()));
    for (int64_t axis = 0; axis < std::ssize(word) && std::isalnum(word[axis]) != 0; ++axis)
      options.dynamic_axes[input][axis] =
          letters.find(word[axis]) != std::string_view::npos ? std::string(1, word[axis]) : "";
  }
  return options;
}

Tensors inputs_at(const Row& row, Sizes sizes) {
  Tensors inputs = make_inputs(draws_for(row, sizes), kFloat32);
  for (Tensor& x : inputs) x = x.detach();
  return inputs;
}

struct Rows : OnnxTest, testing::WithParamInterface<size_t> {};
constexpr size_t kShards = 2;

TEST_P(Rows, RunInOnnxruntimeAtOtherSizes) {
  for (size_t i = GetParam(); i < rows().size(); i += kShards) {
    const Row& row = rows()[i];
    const Function function = [&](const Tensors& inputs) { return Tensors{row.run(inputs)}; };
    const auto error_freeing = [&](const char* letters) {
      return error_of(
          [&] { onnx::save(function, inputs_at(row, {6, 5, 4}), path_of("refused"), freeing(row, letters)); });
    };
    SCOPED_TRACE(row.name);
    if (kWithoutCounterpart.contains(row.name) || kSizedByValues.contains(row.name)) {
      EXPECT_THAT(error_freeing(""),
                  testing::ContainsRegex("^[a-z_]+: .*(no counterpart|depends on the values).*rows.cpp"));
      continue;
    }
    const auto expect_free = [&](const char* letters, std::initializer_list<Sizes> all_sizes) {
      std::vector<Tensors> cases;
      for (const Sizes sizes : all_sizes) {
        try {
          function(cases.emplace_back(inputs_at(row, sizes)));
        } catch (const Error&) {
          cases.pop_back();  // the op refuses that size
        }
      }
      expect_exports(fmt::format("{}-{}", row.name, letters), function, cases, freeing(row, letters));
    };
    if (kNeedFixedR.contains(row.name)) {
      EXPECT_THAT(error_freeing("r"), HasSubstr("fix the axis"));
      expect_free("", {{6, 5, 4}});
      continue;
    }
    expect_free("r", {{5, 5, 4}, {1, 5, 4}, {2, 5, 4}, {10, 5, 4}, {13, 5, 4}});
    if (kNeedFixedCAndK.contains(row.name)) {
      EXPECT_THAT(error_freeing("rck"), HasSubstr("fix the axis"));
    } else {
      expect_free("rck", {{6, 5, 4}, {9, 10, 11}, {3, 14, 2}, {1, 1, 1}});
    }
  }
  EXPECT_FALSE(std::filesystem::exists(path_of("refused")));
}

INSTANTIATE_TEST_SUITE_P(, Rows, testing::Range(size_t{0}, kShards));

}  // namespace
}  // namespace backtape::table
