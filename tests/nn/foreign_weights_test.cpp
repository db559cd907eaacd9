// Weights as Hugging Face and PyTorch save them.

#include "tests/support/support.h"

namespace backtape::nn {
namespace {

struct TiedEnds : Module {
  explicit TiedEnds(bool tied) {
    if (tied) out.weight = in.weight;
  }
  Embedding& in = add("in", Embedding(5, 3));
  Linear& out = add("out", Linear(3, 5, {.bias = false}));
};

TEST(ForeignWeights, ATiedTensorNeedsOneNameAndOneValue) {
  for (const char* name : {"in.weight", "out.weight"}) {
    TiedEnds model(true);
    model.load_state_dict({{name, ones({5, 3})}});
    EXPECT_MATCH(model.out.weight, ones({5, 3}));
    EXPECT_ERROR(TiedEnds(false).load_state_dict({{name, ones({5, 3})}}), "is missing");
  }
  EXPECT_ERROR(TiedEnds(true).load_state_dict(TiedEnds(false).state_dict()), "in.weight and out.weight are one tensor");
}

TEST(ForeignWeights, BatchNormsCountMayBeAFloatOrAbsent) {
  BatchNorm1d norm(2);
  StateDict state = BatchNorm1d(2).state_dict();
  state["num_batches_tracked"] = tensor(7.0);
  norm.load_state_dict(state);
  state.erase("num_batches_tracked");
  norm.load_state_dict(state);
  EXPECT_TRUE(identical(norm.state_dict().at("num_batches_tracked"), tensor(7)));
}

TEST(ForeignWeights, ShardsLoadThroughTheirIndex) {
  const TempFolder folder;
  const StateDict state = TiedEnds(false).state_dict();
  const std::string index =
      folder.write("model.safetensors.index.json", R"({"weight_map": {"in.weight": "a", "out.weight": "b"}})");
  data::write_safetensors(folder / "a", {{{"in.weight", state.at("in.weight")}}});
  TiedEnds model(false);
  EXPECT_ERROR(load(model, index), "/b: cannot read it");
  data::write_safetensors(folder / "b", {{{"out.weight", state.at("out.weight")}}});
  load(model, index);
  EXPECT_TRUE(identical(model.state_dict(), state));
  EXPECT_ERROR(load(model, folder.write("out.json", R"({"weight_map": {"in.weight": "../a"}})")),
               "not in the index's folder");
  EXPECT_ERROR(load(model, folder.write("config.json", "{}")), "no weight_map");
}

}  // namespace
}  // namespace backtape::nn
