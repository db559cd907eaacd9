#include <backtape/autograd/ops/factories.h>
#include <backtape/data/files.h>
#include <backtape/nn/saving.h>

namespace backtape::nn {
namespace {

constexpr const char* kVersionKey = "backtape_checkpoint";
constexpr const char* kVersion = "1";

void add_section(data::NamedTensors& all, const std::string& prefix, const data::NamedTensors& section) {
  for (const auto& [name, tensor] : section) all[prefix + name] = tensor;
}

data::NamedTensors section(const data::NamedTensors& all, const std::string& prefix) {
  data::NamedTensors found;
  for (const auto& [name, tensor] : all) {
    if (name.starts_with(prefix)) found[name.substr(prefix.size())] = tensor;
  }
  return found;
}

/// The integers that were saved for one part of a run; none if the run has no such part.
std::vector<int64_t> numbers(const data::NamedTensors& all, const char* part, bool wanted, int64_t count) {
  require(all.contains(part) == wanted, "it was saved {} a {}", wanted ? "without" : "with", part);
  if (!wanted) return {};
  require(all.at(part).dtype() == kInt64 && all.at(part).numel() == count, "its {} is damaged", part);
  return all.at(part).to_vector<int64_t>();
}

/// The generator that dropout draws from.
Generator& generator_of(const Run& run) {
  return run.loader != nullptr && run.loader->group() != nullptr ? run.loader->group()->generator : default_generator();
}

void restore(const Run& run, const data::TensorFile& file, const data::Metadata& settings) {
  require(file.metadata.contains(kVersionKey), "it is not a checkpoint; nn::load reads a model's weights");
  require(file.metadata.at(kVersionKey) == kVersion, "it is a checkpoint of version {}, and this backtape reads {}",
          file.metadata.at(kVersionKey), kVersion);
  for (const auto& [name, value] : settings) {
    const std::string saved = file.metadata.contains(name) ? file.metadata.at(name) : "";
    require(saved == value, "the run began with {} {}, and cannot go on with {}", name, saved, value);
  }
  const auto random = numbers(file.tensors, "generator", true, 1);
  const auto schedule = numbers(file.tensors, "schedule", run.schedule != nullptr, 1);
  const auto loader = numbers(file.tensors, "loader", run.loader != nullptr, 5);
  if (run.loader != nullptr) {
    require(loader[3] == run.loader->dataset().size() && loader[4] == run.loader->size(),
            "it was saved for {} examples in {} batches, not {} in {}", loader[3], loader[4],
            run.loader->dataset().size(), run.loader->size());
    require(loader[1] >= 0 && loader[2] >= 0 && loader[2] < loader[4], "its loader is damaged");
  }
  const data::NamedTensors optimizer = section(file.tensors, "optimizer.");
  run.optimizer.require_fit(optimizer);
  run.model.load_state_dict(section(file.tensors, "model."));
  run.optimizer.load_state_dict(optimizer);
  if (run.loader != nullptr) run.loader->seek({static_cast<std::uint64_t>(loader[0]), loader[1], loader[2]});
  if (run.schedule != nullptr) run.schedule->seek(schedule[0]);
  default_generator().set_state(static_cast<std::uint64_t>(random[0]));
  generator_of(run) = default_generator();
}

}  // namespace

void save(const Module& model, const data::Path& path, const data::Metadata& metadata) {
  data::write_safetensors(path, {model.state_dict(), metadata});
}

Loaded load(Module& model, const data::Path& path, bool strict) {
  const data::TensorFile file =
      path.ends_with(".json") ? data::read_safetensors_shards(path) : data::read_safetensors(path);
  return {file.metadata, data::naming(path, [&] { return model.load_state_dict(file.tensors, strict); })};
}

void save_checkpoint(const Run& run, const data::Path& path, const data::TensorFile& extra) {
  data::TensorFile file{{{"generator", tensor(static_cast<int64_t>(generator_of(run).state()))}}, extra.metadata};
  file.metadata[kVersionKey] = kVersion;
  add_section(file.tensors, "model.", run.model.state_dict());
  add_section(file.tensors, "optimizer.", run.optimizer.state_dict());
  add_section(file.tensors, "extra.", extra.tensors);
  if (run.schedule != nullptr) file.tensors["schedule"] = tensor(run.schedule->steps());
  if (run.loader != nullptr) {
    const auto [seed, epoch, batch] = run.loader->position();
    file.tensors["loader"] =
        tensor({static_cast<int64_t>(seed), epoch, batch, run.loader->dataset().size(), run.loader->size()});
  }
  data::write_safetensors(path, file);
}

data::TensorFile load_checkpoint(const Run& run, const data::Path& path, const data::Metadata& settings) {
  data::TensorFile file = data::read_safetensors(path);
  data::naming(path, [&] { restore(run, file, settings); });
  file.metadata.erase(kVersionKey);
  return {section(file.tensors, "extra."), file.metadata};
}

}  // namespace backtape::nn
