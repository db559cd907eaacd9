#ifdef BACKTAPE_WITH_ONNX
#include <backtape/autograd.h>
#include <backtape/onnx.h>

#include <nlohmann/json.hpp>

#include <filesystem>
#endif

#include "apps/mnist/commands.h"

namespace backtape::mnist {

#ifdef BACKTAPE_WITH_ONNX

namespace {

/// float32, unless that would round away a feature's spread, as it does a timestamp's.
DType input_type(const Blueprint& blueprint) {
  for (size_t i = 0; i < blueprint.feature_means.size(); ++i) {
    const double deviation = blueprint.feature_deviations[i];
    if (std::abs(blueprint.feature_means[i]) > 1e3 * deviation || deviation > 1e30 || deviation < 1e-30)
      return kFloat64;
  }
  return kFloat32;
}

}  // namespace

int export_onnx(const Arguments& arguments, app::Console& console) {
  if (std::filesystem::is_regular_file(arguments.onnx) && std::filesystem::path(arguments.onnx).extension() != ".onnx")
    throw app::UsageError(fmt::format("--onnx would overwrite {}, whose name does not end in .onnx", arguments.onnx));
  Classifier classifier = Classifier::load(arguments.model);
  const Blueprint& blueprint = classifier.blueprint;
  const auto text_of = [](const app::Json& json) {
    return json.dump(-1, ' ', false, app::Json::error_handler_t::replace);
  };
  onnx::Options options = {.input_names = {classifier.takes_pictures() ? "pixels" : "features"},
                           .output_names = {"logits"},
                           .metadata = {{"classes", text_of(blueprint.schema.classes)}}};
  if (!blueprint.feature_names.empty()) options.metadata["features"] = text_of(blueprint.feature_names);
  const Shape shape(blueprint.schema.shape);
  const DType type = input_type(blueprint);
  const auto logits = [&](const Tensor& raw) {
    const Tensor x = classifier.prepared(raw, type);
    return classifier.network(blueprint.input_scale == 1 ? x : x * blueprint.input_scale);
  };
  onnx::save(logits, zeros(shape.inserted(0, 1), type), arguments.onnx, options);
  console.say("Saved {}, which takes {} {} of [batch, {} and gives logits of [batch, {}]", arguments.onnx, type,
              options.input_names[0], to_string(shape).substr(1), blueprint.schema.classes.size());
  console.print_result({{"onnx", arguments.onnx},
                        {"input", options.input_names[0]},
                        {"input_shape", blueprint.schema.shape},
                        {"input_type", to_string(type)},
                        {"classes", blueprint.schema.classes}});
  return 0;
}

#else

int export_onnx(const Arguments& /*arguments*/, app::Console& /*console*/) {
  fail("this build has no ONNX; install libonnx-dev and libprotobuf-dev, and build again");
}

#endif

}  // namespace backtape::mnist
