#include <backtape/backtape.h>
#include <backtape/data/files.h>
#include <backtape/data/formats/csv.h>
#include <backtape/data/formats/folders.h>
#include <backtape/data/formats/picture_folders.h>

#include <nlohmann/json.hpp>

#include <fstream>

#include "apps/mnist/commands.h"
#include "apps/mnist/handwriting.h"

namespace backtape::mnist {
namespace {

namespace fs = std::filesystem;

/// The separator beside the file name that ends near `name`. Other cells may hold other separators as text.
char separator_beside(std::string_view text, size_t name) {
  for (const size_t at : {text.find_first_of("\t;,\n", name), text.find_last_of("\t;,\n", name)}) {
    if (at != std::string_view::npos && text[at] != '\n') return text[at];
  }
  return ',';
}

/// A text file whose every line names a picture, perhaps under a title and a header. Other tables give nothing.
std::vector<fs::path> pictures_listed_in(const fs::path& table) {
  std::vector<fs::path> listed;
  if (!fs::is_regular_file(table)) return listed;
  std::string start(4096, 0);
  std::ifstream(table).read(start.data(), std::ssize(start));
  for (char& letter : start) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const size_t first_name = std::min(start.find(".png"), start.find(".jp"));
  if (!data::has_table_name(table) || first_name == std::string::npos) return listed;
  const auto path_in = [&](std::string_view cell) {
    return table.parent_path() / cell.substr(cell.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  };
  const auto is_file = [&](std::string_view cell) {
    std::error_code unknown;
    return fs::is_regular_file(path_in(cell), unknown);
  };
  data::CsvSplitter splitter(separator_beside(start, first_name), [&](data::Cells cells, int64_t line) {
    const auto name = std::ranges::find_if(cells, [](std::string_view cell) { return data::has_picture_name(cell); });
    if (name != cells.end()) return listed.push_back(path_in(*name));
    require(listed.empty() && std::ranges::none_of(cells, is_file), "line {} names no PNG or JPEG file", line);
  });
  data::naming(table, [&] { splitter.feed(data::bytes_of(data::read_bytes(table))), splitter.finish(); });
  return listed;
}

class Predictor {
 public:
  Predictor(const Arguments& arguments, app::Console& console)
      : arguments_(arguments), console_(console), classifier_(Classifier::load(arguments.model)) {}

  /// A failure is noted, and the other inputs go on.
  void read(const fs::path& path, int depth = 0) {
    try {
      if (fs::is_directory(path)) {
        if (depth == 0) visited_.clear();
        if (!visited_.insert(fs::canonical(path)).second) return;  // a link can lead back
        std::vector<fs::path> entries = data::visible_entries(path);
        require(!entries.empty() && depth < 8, "{}: the folder is empty, or nested too deeply", path.string());
        std::ranges::stable_sort(entries, data::is_named_before);
        for (const fs::path& entry : entries) read(entry, depth + 1);
      } else if (const auto listed = classifier_.takes_pictures() ? pictures_listed_in(path) : std::vector<fs::path>();
                 !listed.empty()) {
        for (const fs::path& entry : listed) read(entry, depth + 1);
      } else if (const data::FileName name(path); name.is_table || name.is_array) {
        read_rows(path);
      } else {
        read_picture(path);
      }
    } catch (const std::exception& error) {
      fmt::print(stderr, "backtape-mnist: {}\n", app::printable(error.what()));
      errors_.push_back({{"input", path.string()}, {"error", error.what()}});
    }
  }

  int conclude() {
    console_.print_result({{"predictions", predictions_}, {"errors", errors_}});
    if (!arguments_.csv.empty() && !predictions_.empty()) data::write_file(arguments_.csv, {csv_});
    return errors_.empty() ? 0 : 1;
  }

 private:
  void read_picture(const fs::path& path) {
    const Blueprint& blueprint = classifier_.blueprint;
    const Tensor picture = data::read_picture(path);
    require(classifier_.takes_pictures(), "{}: the model takes rows of {} numbers, not pictures", path.string(),
            blueprint.schema.shape[0]);
    const Tensor seen = blueprint.character_box > 0
                            ? prepare_digit(picture, blueprint.schema.shape[0], blueprint.character_box)
                            : data::as_example(picture, blueprint.schema);
    if (seen.defined()) return classify({seen.unsqueeze(0)}, path, false);
    add_blank(path.string(), path.filename().string());
  }

  void read_rows(const fs::path& path) {
    data::ReadOptions options = classifier_.read_options();
    options.label = arguments_.source.label;
    options.skip_labels = true;
    const data::Examples examples = data::read_examples(path, options);
    // Standard output is the predictions' alone.
    for (const std::string& note : examples.notes) fmt::print(stderr, "{}\n", app::printable(note));
    data::naming(path, [&] { classify(examples, path, true); });
  }

  void classify(const data::Examples& examples, const fs::path& path, bool are_rows) {
    const auto [chances, classes] = max(classifier_.probabilities(examples), 1);
    for (int64_t i = 0; i < examples.size(); ++i) {
      const std::string input = are_rows ? fmt::format("{}:{}", path.string(), i + 1) : path.string();
      const std::string id = !examples.ids.empty() ? examples.ids[i]
                             : are_rows            ? std::to_string(i + 1)
                                                   : path.filename().string();
      if (examples.are_pictures() && amax(examples.inputs[i]).item() == amin(examples.inputs[i]).item()) {
        add_blank(input, id);
        continue;
      }
      const std::string& label = classifier_.blueprint.schema.classes[classes[i].item<size_t>()];
      const double probability = chances[i].item();
      console_.say("{}\t{}\t{:.4f}", input, label, probability);
      const app::Json number = app::Json::parse(label, nullptr, false);
      predictions_.push_back({{"input", input},
                              {"label", number.is_number_integer() ? number : app::Json(label)},
                              {"probability", probability}});
      csv_ += fmt::format("{},{}\n", data::csv_cell(id), data::csv_cell(label));
      if (arguments_.seen.empty() || !examples.are_pictures()) continue;
      fs::create_directories(arguments_.seen);
      data::write_png(
          fs::path(arguments_.seen) / fmt::format("{}-{}.seen.png", predictions_.size(), path.stem().string()),
          for_png(examples.inputs[i]));
    }
  }

  void add_blank(const std::string& input, const std::string& id) {
    console_.say("{}\tblank", input);
    predictions_.push_back({{"input", input}, {"label", nullptr}, {"probability", nullptr}, {"blank", true}});
    csv_ += data::csv_cell(id) + ",\n";
  }

  const Arguments& arguments_;
  app::Console& console_;
  Classifier classifier_;
  std::set<fs::path> visited_;
  app::Json predictions_ = app::Json::array();
  app::Json errors_ = app::Json::array();
  std::string csv_ = "ImageId,Label\n";
};

}  // namespace

int predict(const Arguments& arguments, app::Console& console) {
  // `--csv test.csv` is an easy slip, and only an earlier list of predictions is ours to replace.
  if (std::string header; fs::is_regular_file(arguments.csv) && std::getline(std::ifstream(arguments.csv), header) &&
                          header != "ImageId,Label") {
    throw app::UsageError(fmt::format("--csv would overwrite {}, which does not hold predictions", arguments.csv));
  }
  Predictor predictor(arguments, console);
  for (const std::string& input : arguments.inputs) predictor.read(input);
  return predictor.conclude();
}

}  // namespace backtape::mnist
