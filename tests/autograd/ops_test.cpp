// Everything that is checked for every row of the op table.

#include <fstream>
#include <set>

#include "tests/support/steps.h"
#include "tests/support/support.h"
#include "tests/table/table.h"

namespace backtape::table {
namespace {

/// Where backtape deliberately accepts or refuses other shapes than PyTorch; docs/from-pytorch.md says why.
const std::set<std::string> kOtherVerdict = {"masked_fill/broadcast_first", "scatter_add/broadcast_second",
                                             "scatter/broadcast_second",    "scatter_mean/broadcast_second",
                                             "index_by_mask/scalar",        "interpolate_linear/empty",
                                             "pixel_shuffle/empty"};
/// Where PyTorch gives a gradient to values that do not reach the result. Finite differences are the judge there.
const std::set<std::string> kWrongInPyTorch = {"scatter_prod/broadcast_second", "assign_rows/mismatched"};

/// PyTorch's digest of a case, or nothing if it threw.
std::optional<Tensor> fixture(const std::string& name) {
  static const std::map<std::string, std::string> digests = [] {
    std::map<std::string, std::string> all;
    std::ifstream file(BACKTAPE_SOURCE_DIR "/tests/fixtures/ops.txt");
    for (std::string key; file >> key;) std::getline(file, all[key]);
    return all;
  }();
  require(digests.contains(name), "{} has no fixture; run tests/fixtures/make_op_fixtures.py", name);
  if (digests.at(name).ends_with("error")) return std::nullopt;
  std::vector<double> numbers;
  std::istringstream words(digests.at(name));
  for (std::string word; words >> word;) numbers.push_back(std::strtod(word.c_str(), nullptr));
  return tensor(numbers);
}

Tensor probe(const Tensor& values, std::uint64_t seed) {
  return sum(values.to(kFloat64) * Draw{values.shape(), -2, 2, '%'}.make(seed));
}

/// The result, then the gradient of its probe by each input that requires one.
Tensors results_of(const Row& row, const Tensors& inputs, bool create_graph = false) {
  Tensors results = {row.run(inputs)};
  if (!results[0].requires_grad()) return results;
  Tensors wanted;
  std::ranges::copy_if(inputs, std::back_inserter(wanted), &Tensor::requires_grad);
  std::ranges::copy(grad(probe(results[0], 100), wanted, {.create_graph = create_graph, .allow_unused = true}),
                    std::back_inserter(results));
  return results;
}

Tensor digest(const Tensors& results) {
  std::vector<double> numbers(results[0].shape().begin(), results[0].shape().end());
  numbers.insert(numbers.begin(), static_cast<double>(results[0].dim()));
  for (const Tensor& result : results) numbers.push_back(probe(result, &result == results.data() ? 100 : 200).item());
  return tensor(numbers);
}

/// The same values with the axes reversed in memory, and perhaps with gaps.
Tensor relaid(const Tensor& x, bool with_gaps) {
  Shape reversed;
  for (int64_t axis = x.dim(); axis-- > 0;) reversed.push_back(axis);
  const Tensor turned = x.detach().permute(reversed).contiguous();
  return (with_gaps ? stack({turned, zeros_like(turned)}, -1).contiguous()[{Ellipsis, 0}] : turned)
      .permute(reversed)
      .detach()
      .requires_grad_(x.requires_grad());
}

void expect_alike(const Tensors& found, const Tensors& expected, double tolerance) {
  ASSERT_EQ(found.size(), expected.size());
  for (size_t i = 0; i < found.size(); ++i) EXPECT_MATCH(found[i], expected[i], tolerance) << "in result " << i;
}

/// Sizes that give the first input about side² elements.
Sizes grown(const Row& row, int64_t side) {
  const auto elements = [&](Sizes sizes) { return draws_for(row, sizes)[0].shape.numel(); };
  if (elements({11, 11, 11}) >= 11 * elements({1, 11, 1}) && elements({11, 11, 11}) >= 11 * elements({11, 1, 1})) {
    return for_benchmark(row, {side, side, 67});
  }
  // It has one long axis.
  const bool is_r = elements({11, 1, 1}) > elements({1, 1, 1});
  return is_r ? Sizes{side * side / elements({1, 1, 1}), 3, 3} : Sizes{3, side * side / elements({1, 1, 1}), 3};
}

struct Op : testing::TestWithParam<size_t> {
  const Row& row = rows()[GetParam()];
  const std::vector<Case> cases = cases_of(row);
};

TEST_P(Op, AgreesWithPyTorchInEveryShapeLayoutAndType) {
  for (const Case& one : cases) {
    const std::string name = row.name + "/" + one.name;
    SCOPED_TRACE(name);
    const Tensors inputs = make_inputs(one.draws, kFloat64);
    const std::optional<Tensor> expected = fixture(name);
    if (expected.has_value() == kOtherVerdict.contains(name)) {
      EXPECT_THAT(error_of([&] { row.run(inputs); }),
                  testing::ContainsRegex(R"(^[a-z_+*/=0-9-]+: .*(\[|index|label).*called at .*rows.cpp)"));
      continue;
    }
    Tensors results;
    EXPECT_NO_THROW(results = results_of(row, inputs));
    if (!expected || results.empty()) continue;
    if (kWrongInPyTorch.contains(name)) {
      EXPECT_MATCH(digest(results)[Slice(0, -1)], (*expected)[Slice(0, -1)], 1e-9);
      EXPECT_TRUE(gradcheck(row.run, inputs));
    } else {
      EXPECT_MATCH(digest(results), *expected, 1e-9);
    }
    for (const bool with_gaps : {false, true}) {
      Tensors others;
      for (const Tensor& input : inputs) others.push_back(relaid(input, with_gaps));
      expect_alike(results_of(row, others), results, 1e-10);
    }

    Tensors singles = make_inputs(one.draws, kFloat32);
    Tensors doubles;
    for (const Tensor& x : singles)
      doubles.push_back(is_floating(x.dtype()) ? x.detach().to(kFloat64).requires_grad_(x.requires_grad()) : x);
    expect_alike(results_of(row, singles), results_of(row, doubles), one.name == "large" ? 1e-3 : 5e-5);
  }
}

TEST_P(Op, IgnoresTheThreadCount) {
  // The inputs grow until the op itself, forward or backward, is shared out.
  const int64_t before = kernels::shares_offered();
  const Threads one(1);
  std::vector<Draw> draws = cases.back().draws;
  for (int64_t side = 301; kernels::shares_offered() == before && side < 5000; side = 2 * side + 1) {
    const Tensors inputs = make_inputs(draws, kFloat32);
    const Tensor alone = row.run(inputs);
    const Tensors upstream = {Draw{alone.shape(), -2, 2, '%'}.make(100, kFloat32)};
    Tensors wanted;
    std::ranges::copy_if(inputs, std::back_inserter(wanted), &Tensor::requires_grad);
    const auto with_gradients = [&](const Tensor& result) {
      Tensors all = result.requires_grad() ? grad({result}, wanted, upstream, {.allow_unused = true}) : Tensors();
      all.push_back(result);
      return all;
    };
    const Tensors found = (Threads(3), with_gradients(row.run(inputs)));
    for (size_t i = 0; const Tensor& expected : with_gradients(alone)) EXPECT_TRUE(identical(found[i++], expected));
    draws = draws_for(row, side < 2000 ? grown(row, side) : Sizes{side * side / 6, 6, 3});  // last, a tall one
  }
  EXPECT_EQ(kernels::shares_offered() > before, row.name != "nonzero") << "nonzero alone has no threads";
}

TEST_P(Op, TakesAnExpandedTensorAsItsCopy) {
  const Tensors inputs = make_inputs(cases[2].draws, kFloat64);
  for (int64_t axis = 0; axis < inputs[0].dim(); ++axis) {
    Tensors expanded = inputs;
    Tensors copied = inputs;
    expanded[0] = slice(inputs[0].detach(), axis, 0, 1).expand(inputs[0].shape());
    copied[0] = expanded[0].clone().requires_grad_(inputs[0].requires_grad());
    expanded[0].requires_grad_(inputs[0].requires_grad());
    expect_alike(results_of(row, expanded), results_of(row, copied), 1e-10);
  }
}

TEST_P(Op, HasRightDerivativesForEachSubsetOfItsInputs) {
  const Tensors inputs = make_inputs(cases[0].draws, kFloat64);
  const Tensor value = row.run(inputs);
  EXPECT_EQ(value.requires_grad(), is_floating(value.dtype()) && std::ranges::any_of(inputs, &Tensor::requires_grad));
  if (!value.requires_grad()) return;
  expect_alike(results_of(row, inputs, true), results_of(row, inputs), 1e-12);
  const GradcheckReport second = gradgradcheck(row.run, inputs);
  EXPECT_TRUE(second) << to_string(second);
  for (unsigned subset = 1; subset < 1U << inputs.size(); ++subset) {
    Tensors some;
    for (const Tensor& x : inputs) some.push_back((subset >> some.size() & 1) != 0 ? x : x.detach());
    if (std::ranges::count_if(some, &Tensor::requires_grad) != std::popcount(subset)) continue;
    const GradcheckReport first = gradcheck(row.run, some, {.atol = 1e-7, .rtol = 1e-6});
    EXPECT_TRUE(first) << to_string(first);
  }
}

/// The row as a function of some of its inputs, with a direction for each.
struct Varied {
  Varied(const Row& row, const Tensors& all, unsigned subset) {
    std::vector<size_t> places;
    for (size_t i = 0; i < all.size(); ++i) {
      if ((subset >> i & 1) == 0 || !all[i].requires_grad()) continue;
      places.push_back(i);
      inputs.push_back(all[i].detach());
      directions.push_back(Draw{all[i].shape(), -1, 1, '%'}.make(50 + i, all[i].dtype()));
    }
    function = [&row, all, places](const Tensors& given) {
      Tensors mixed;
      for (const Tensor& x : all) mixed.push_back(x.detach());
      for (size_t i = 0; i < places.size(); ++i) mixed[places[i]] = given[i];
      return row.run(mixed);
    };
  }

  /// The tangent by reverse mode alone, as the transpose of the backward pass.
  Tensor tangent_in_reverse(const Tensors& at) const {
    const auto pulled_back = [&](const Tensor& u) { return dot(vjp(function, at, u).derivative, directions); };
    return value_and_grad(pulled_back, zeros_like(function(inputs))).derivative;
  }
  static Tensor dot(const Tensors& a, const Tensors& b) {
    Tensor total = zeros({}, a[0].dtype());
    for (size_t i = 0; i < a.size(); ++i) total = total + sum(a[i] * b[i]);
    return total;
  }

  std::function<Tensor(const Tensors&)> function;
  Tensors inputs;
  Tensors directions;
};

TEST_P(Op, ForwardModeAgreesWithReverseMode) {
  for (const Case& one : cases) {
    const std::string name = row.name + "/" + one.name;
    if (fixture(name).has_value() == kOtherVerdict.contains(name)) continue;
    Tensors inputs = make_inputs(one.draws, kFloat64);
    if (one.name == "under_a_vector")
      std::ranges::transform(inputs, inputs.begin(), [](auto x) { return relaid(x, true); });
    const unsigned all = (1U << inputs.size()) - 1;
    for (unsigned subset = &one == cases.data() ? 1 : all; subset <= all; ++subset) {
      SCOPED_TRACE(fmt::format("{}, inputs {:b}", name, subset));
      const Varied varied(row, inputs, subset);
      if (varied.inputs.empty()) continue;
      const auto [value, tangent] = jvp(varied.function, varied.inputs, varied.directions);
      EXPECT_MATCH(value, row.run(inputs), 1e-12);
      EXPECT_FALSE(value.requires_grad() || tangent.requires_grad());
      if (one.name == "empty" && any(isnan(value)).item<bool>()) continue;  // the mean of nothing has no slope
      EXPECT_MATCH(tangent, is_floating(value.dtype()) ? varied.tangent_in_reverse(varied.inputs) : zeros_like(value),
                   1e-10);
    }
  }
}

TEST_P(Op, ForwardModeNestsWithItselfAndWithReverseMode) {
  const Varied varied(row, make_inputs(cases[0].draws, kFloat64), ~0U);
  if (varied.inputs.empty() || !is_floating(varied.function(varied.inputs).dtype())) return;
  const auto loss = [&](const Tensors& at) { return probe(sin(varied.function(at)), 100); };
  const auto slope = [&](const Tensors& at) { return jvp(loss, at, varied.directions).derivative; };
  const auto slope_in_reverse = [&](const Tensors& at) {
    return Varied::dot(value_and_grad(loss, at).derivative, varied.directions);
  };
  const Tensors expected = value_and_grad(slope_in_reverse, varied.inputs).derivative;
  expect_alike(value_and_grad(slope, varied.inputs).derivative, expected, 1e-10);
  Tensors others;
  for (const Tensor& direction : varied.directions) others.push_back(cos(5 * direction));
  for (const bool recording : {true, false}) {
    const GradModeGuard mode(recording);
    EXPECT_MATCH(jvp(slope, varied.inputs, others).derivative, Varied::dot(expected, others), 1e-10);
    EXPECT_MATCH(jvp(slope_in_reverse, varied.inputs, others).derivative, Varied::dot(expected, others), 1e-10);
  }
}

/// The ops whose results' sizes depend on values.
bool has_no_fixed_shape(const Row& row) {
  return row.name == "nonzero" || row.name == "masked_select" || row.name == "index_by_mask" || row.name == "bincount";
}

/// The cases that the op accepts.
std::vector<Case> good_cases(const Row& row) {
  std::vector<Case> good = cases_of(row);
  std::erase_if(good, [&](const Case& one) {
    return fixture(row.name + "/" + one.name).has_value() == kOtherVerdict.contains(row.name + "/" + one.name);
  });
  return good;
}

Tensors other_inputs(const std::vector<Draw>& draws, std::uint64_t seed, DType type = kFloat64) {
  Tensors inputs;
  for (const Draw& draw : draws) inputs.push_back(draw.make(seed + inputs.size(), type));
  return inputs;
}

Tensors requiring_gradients(const Tensors& inputs) {
  Tensors wanted;
  std::ranges::copy_if(inputs, std::back_inserter(wanted), &Tensor::requires_grad);
  return wanted;
}

/// The outputs, followed by the gradients of the first one's probe.
Tensors with_gradients(Tensors outputs, const Tensors& inputs, bool create_graph = false) {
  if (!outputs[0].requires_grad()) return outputs;
  const Tensors gradients =
      grad(probe(outputs[0], 100), requiring_gradients(inputs), {.create_graph = create_graph, .allow_unused = true});
  outputs.insert(outputs.end(), gradients.begin(), gradients.end());
  return outputs;
}

TEST_P(Op, UnderVmapMeansWhatTheLoopMeans) {
  constexpr int64_t kExamples = 3;
  for (const Case& one : good_cases(row)) {
    if (one.name == "large") continue;
    const unsigned all = (1U << one.draws.size()) - 1;
    for (unsigned subset = one.name == cases[0].name ? 1 : all; subset <= all; ++subset) {
      SCOPED_TRACE(fmt::format("{}, inputs {:b}", one.name, subset));
      const int64_t axis = subset == all && one.name != cases[0].name ? -1 : 0;
      Tensors inputs = make_inputs(one.draws, kFloat64);
      Tensors batches;
      for (size_t i = 0; i < inputs.size(); ++i) {
        if ((subset >> i & 1) == 0) continue;
        Tensors examples;
        for (int64_t example = 0; example < kExamples; ++example)
          examples.push_back(one.draws[i].make(10 * example + i).detach());
        batches.push_back(inputs[i] = stack(examples, axis).contiguous().requires_grad_(inputs[i].requires_grad()));
      }
      const auto on_example = [&](const Tensors& example) {
        Tensors mixed = inputs;
        for (size_t i = 0, next = 0; i < mixed.size(); ++i)
          mixed[i] = (subset >> i & 1) != 0 ? example[next++] : mixed[i];
        return results_of(row, mixed, true);
      };
      if (has_no_fixed_shape(row) && (row.name == "bincount" ? subset & 1 : subset >> (inputs.size() - 1)) != 0) {
        EXPECT_THAT(error_of([&] { vmap(on_example, {.in_dims = axis})(batches); }),
                    testing::ContainsRegex("depends on the values.*rows.cpp"));
        continue;
      }
      std::vector<Tensors> columns;
      for (int64_t example = 0; example < kExamples; ++example) {
        Tensors own;
        for (const Tensor& batch : batches) own.push_back(select(batch, axis, example));
        const Tensors results = on_example(own);
        columns.resize(results.size());
        for (size_t i = 0; i < results.size(); ++i) columns[i].push_back(results[i]);
      }
      Tensors expected;
      for (const Tensors& column : columns) expected.push_back(stack(column));
      expect_alike(with_gradients(vmap(on_example, {.in_dims = axis})(batches), inputs),
                   with_gradients(expected, inputs), 1e-10);
    }
  }
}

TEST_P(Op, CompiledMeansWhatEagerMeans) {
  const auto value_of = [](size_t index, const Tensors& inputs) { return Tensors{rows()[index].run(inputs)}; };
  const auto among_others = [](size_t index, const Tensors& inputs) {
    // Element-wise neighbours give it something to fuse with.
    const auto varied = [](const Tensor& x) { return x.requires_grad() ? x * 0.5 + x * 0.5 : x; };
    Tensors changed;
    std::ranges::transform(inputs, std::back_inserter(changed), varied);
    return with_gradients({varied(rows()[index].run(changed))}, inputs, false);
  };
  for (const Case& one : good_cases(row)) {
    SCOPED_TRACE(one.name);
    const auto compiled = compile(value_of);
    if (has_no_fixed_shape(row)) {
      EXPECT_THAT(error_of([&] { compiled(GetParam(), make_inputs(one.draws, kFloat64)); }),
                  testing::ContainsRegex("depends on the values.*rows.cpp"));
      continue;
    }
    // The second call has other values than the trace, and checks itself.
    for (const std::uint64_t seed : {10, 20}) {
      const Tensors inputs = other_inputs(one.draws, seed);
      expect_alike(with_gradients(compiled(GetParam(), inputs), inputs), results_of(row, inputs), 1e-10);
    }
    const auto with_grad_inside = compile(among_others);
    const DType type = one.name == "large" ? kFloat64 : kFloat32;
    with_grad_inside(GetParam(), other_inputs(one.draws, 30, type));
    const Tensors inputs = other_inputs(one.draws, 40, type);
    expect_alike(with_grad_inside(GetParam(), inputs), among_others(GetParam(), inputs),
                 type == kFloat64 ? 1e-10 : 5e-5);
  }
}

TEST_P(Op, CompiledHasHigherDerivativesTangentsAndBatches) {
  const Tensors inputs = make_inputs(cases[0].draws, kFloat64);
  if (has_no_fixed_shape(row) || !row.run(inputs).requires_grad()) return;
  const auto loss = [](size_t index, const Tensors& at) { return probe(sin(rows()[index].run(at)), 100); };
  const auto derivatives = [&](const auto& function) {
    const Tensors wanted = requiring_gradients(inputs);
    const auto of_wanted = [&](const Tensors& at) {
      Tensors mixed = inputs;
      for (size_t i = 0, next = 0; i < mixed.size(); ++i) mixed[i] = inputs[i].requires_grad() ? at[next++] : mixed[i];
      return function(GetParam(), mixed);
    };
    const Tensor slope =
        Varied::dot(grad(of_wanted(wanted), wanted, {.create_graph = true, .allow_unused = true}), wanted);
    Tensors all = grad(slope, wanted, {.allow_unused = true});
    std::ranges::copy(hvp(of_wanted, wanted, wanted).derivative, std::back_inserter(all));
    Tensors batches;
    for (const Tensor& x : wanted) batches.push_back(stack({x, 0.9 * x}));
    std::ranges::copy(vmap([&](const Tensors& at) { return value_and_grad(of_wanted, at).derivative; })(batches),
                      std::back_inserter(all));
    return all;
  };
  expect_alike(derivatives(compile(loss)), derivatives(loss), 1e-9);
}

TEST_P(Op, TakesOneTensorInSeveralPlaces) {
  const std::vector<Draw>& draws = cases[0].draws;
  const Tensors inputs = make_inputs(draws, kFloat64);
  const auto sharing = [&](const Tensor& x, bool copies) {
    Tensors shared = inputs;
    for (size_t i = 0; i < draws.size(); ++i) {
      if (draws[i].kind == 'f' && draws[i].shape == x.shape()) shared[i] = copies ? x.clone() : x;
    }
    const Tensor value = row.run(shared);
    return Tensors{value, grad(probe(value, 100), x, {.allow_unused = true})};
  };
  const Tensor x = Draw{draws.back().shape, 0.3, 2}.make(9);
  expect_alike(sharing(x, false), sharing(x, true), 1e-12);
}

INSTANTIATE_TEST_SUITE_P(, Op, testing::Range(size_t{0}, rows().size()),
                         [](const auto& index) { return rows()[index.param].name; });

TEST(Ops, RandomExpressionsMatchFiniteDifferences) {
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    const auto expression = [seed](const Tensor& x, const Tensor& y) {
      Generator generator(seed);
      Tensors values = {x, y.expand(x.shape())};
      for (int step = 0; step < 8; ++step) {
        const Tensor& other = values[generator.below(std::ssize(values))];
        values.push_back(kSmoothSteps[generator.below(std::size(kSmoothSteps))](
            values[values.size() - 1 - generator.below(2)], other));
      }
      return values.back();
    };
    const Tensors inputs = {Draw{{2, 3}, -1, 1}.make(seed), Draw{{3}, -1, 1}.make(seed + 100)};
    for (const auto& check : {gradcheck, gradgradcheck}) {
      const GradcheckReport report = check(expression, inputs, {});
      EXPECT_TRUE(report) << "seed " << seed << ": " << to_string(report);
    }
    const Tensors v = {Draw{{2, 3}, -1, 1, '%'}.make(seed + 200), Draw{{3}, -1, 1, '%'}.make(seed + 300)};
    const auto tangent = [&](const Tensors& at) { return jvp(expression, at, v).derivative; };
    const Tensors blocks = jacobian(expression, inputs);
    EXPECT_MATCH(tangent(inputs), sum(blocks[0] * v[0], {2, 3}) + sum(blocks[1] * v[1], 2), 1e-10) << "seed " << seed;
    EXPECT_TRUE(gradcheck(tangent, inputs)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace backtape::table
