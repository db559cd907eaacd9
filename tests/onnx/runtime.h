#pragma once

#include <backtape/onnx.h>

#include <onnx/onnx_pb.h>

#include "tests/apps/command.h"

namespace backtape {

/// Collects exported files with their cases, and at the end runs them all in onnxruntime. BACKTAPE_ONNXRUNTIME names a
/// Python that has it.
class OnnxTest : public AppTest {
 protected:
  using Function = std::function<Tensors(const Tensors&)>;

  std::string path_of(const std::string& name) const { return folder / (name + ".onnx"); }

  void expect_gives(const std::string& name, const Tensors& inputs, const Tensors& outputs) {
    data::TensorFile file;
    for (size_t i = 0; i < inputs.size(); ++i) file.tensors[std::to_string(i)] = inputs[i].detach();
    const std::string stem = fmt::format("{}.{}", name, expected_.size());
    data::write_safetensors(folder / (stem + ".safetensors"), file);
    expected_.emplace_back(stem, outputs);
  }

  /// Exports on the first inputs, and runs on all.
  void expect_exports(const std::string& name, const Function& function, const std::vector<Tensors>& cases,
                      const onnx::Options& options = {}) {
    try {
      onnx::save(function, cases[0], path_of(name), options);
    } catch (const Error& error) {
      GTEST_FAIL() << name << ": " << error.what();
    }
    for (const Tensors& inputs : cases) expect_gives(name, inputs, function(inputs));
  }

  /// The same for one random input of each shape.
  void expect_exports(const std::string& name, const TensorFunction& function, const std::vector<Shape>& shapes,
                      const std::map<int64_t, std::string>& free_axes = {}) {
    std::vector<Tensors> cases;
    for (const Shape& shape : shapes) cases.push_back({randn(shape)});
    expect_exports(name, Function([&](const Tensors& x) { return Tensors{function(x)}; }), cases,
                   {.dynamic_axes = {{"input", free_axes}}});
  }

  ::onnx::ModelProto opened(const std::string& name) const {
    ::onnx::ModelProto model;
    EXPECT_TRUE(model.ParseFromString(contents_of(path_of(name))));
    return model;
  }
  std::vector<std::string> ops_in(const std::string& name) const {
    const ::onnx::ModelProto model = opened(name);
    std::vector<std::string> ops;
    for (const auto& node : model.graph().node()) ops.push_back(node.op_type());
    return ops;
  }

  void SetUp() override { manual_seed(1); }
  void TearDown() override {
    if (expected_.empty()) return;
    const char* const python = std::getenv("BACKTAPE_ONNXRUNTIME");
    if (python == nullptr) GTEST_SKIP() << "the files passed ONNX's checker; set BACKTAPE_ONNXRUNTIME to run them";
    const Outcome outcome =
        shell(fmt::format("'{}' '{}/tests/onnx/run_in_onnxruntime.py' .", python, BACKTAPE_SOURCE_DIR));
    for (const auto& [stem, outputs] : expected_) {
      if (!std::filesystem::exists(folder / (stem + ".out"))) {
        ADD_FAILURE() << stem << " did not run";
        continue;
      }
      const data::NamedTensors found = data::read_safetensors(folder / (stem + ".out")).tensors;
      ASSERT_EQ(found.size(), outputs.size()) << stem;
      for (size_t i = 0; i < outputs.size(); ++i) {
        EXPECT_EQ(found.at(std::to_string(i)).dtype(), outputs[i].dtype()) << stem;
        EXPECT_MATCH(found.at(std::to_string(i)), outputs[i].detach(), tolerance) << stem << ", output " << i;
      }
    }
    EXPECT_THAT(outcome.err, testing::Not(HasSubstr(".onnx: ")));
  }

  double tolerance = 1e-5;

 private:
  std::vector<std::pair<std::string, Tensors>> expected_;
};

}  // namespace backtape
