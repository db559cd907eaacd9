#include <backtape/autograd/error.h>
#include <backtape/data/formats/folders.h>
#include <backtape/data/formats/text.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

namespace backtape::data {
namespace {

namespace fs = std::filesystem;
using Words = std::initializer_list<std::string_view>;

constexpr int kSearchDepth = 3;

bool is_among(std::string_view word, Words words) { return std::ranges::find(words, word) != words.end(); }

bool holds_class_folders(const fs::path& folder) {
  return std::ranges::count_if(visible_entries(folder), [](const fs::path& entry) {
           if (const FileName name(entry); !fs::is_directory(entry) || name.is_train || name.is_test) return false;
           return std::ranges::any_of(visible_entries(entry), has_picture_name);
         }) >= 2;
}

/// Candidate datasets, by their folder and family.
class Search {
 public:
  using Key = std::pair<fs::path, std::string>;

  void visit(const fs::path& folder, int depth) {
    std::error_code unknown;
    // A run's folder holds a history.csv, and a link can lead back.
    const bool is_run =
        !visited_.empty() && fs::exists(folder / "history.csv", unknown) && fs::exists(folder / "report.html", unknown);
    if (is_run || !visited_.insert(fs::canonical(folder, unknown)).second) return;
    for (const fs::path& entry : visible_entries(folder)) {
      const FileName name(entry);
      if (!fs::is_directory(entry)) {
        // Kaggle puts each file inside a folder of its own name.
        const bool is_wrapped = FileName(folder).is_array || fs::path(plain_name(entry)).stem() == plain_name(folder) ||
                                has_table_name(folder);
        if ((name.is_array || name.is_table) && !fs::is_other(entry, unknown))
          note(entry, name, is_wrapped ? folder.parent_path() : folder);
      } else if (holds_class_folders(entry)) {
        note(entry, name, folder);
      } else if (depth > 1) {
        visit(entry, depth - 1);
      }
    }
  }

  SetFiles validation_set(const Key& key) { return validation_[key]; }

  /// A validation set stands in for a missing test set.
  std::map<Key, DatasetFiles> datasets() const {
    std::map<Key, DatasetFiles> all = found_;
    for (const auto& [key, files] : validation_) {
      SetFiles& set = all[key].train.inputs.empty() ? all[key].train : all[key].test;
      if (set.inputs.empty()) set = files;
    }
    // A table of labels alone is a list of class names, or the like.
    std::erase_if(all, [](const auto& item) {
      const auto& [train, test] = item.second;
      return train.inputs.empty() && test.inputs.empty() &&
             (has_table_name(train.labels) || has_table_name(test.labels));
    });
    for (auto& [key, files] : all) {
      // So is labels.csv beside train.csv.
      const bool is_stray = has_table_name(files.train.labels) && !FileName(files.train.labels).is_train &&
                            FileName(files.train.inputs).is_train;
      if (is_stray) files.train.labels.clear();
    }
    return all;
  }

 private:
  void note(const fs::path& entry, const FileName& name, const fs::path& home) {
    const bool is_note = entry.extension() == ".txt" && !name.is_train && !name.is_test && !name.is_validation;
    if (is_note || name.family.find("submission") != std::string::npos) return;
    const Key key(home, name.family);
    SetFiles& set = name.is_test                           ? found_[key].test
                    : name.is_validation && !name.is_train ? validation_[key]
                                                           : found_[key].train;
    fs::path& slot = name.is_labels ? set.labels : set.inputs;
    // Of a file and its gzipped or respelled twin, the first will do.
    const bool is_twin = slot.empty() || has_table_name(slot) == name.is_table;
    require(is_twin, "both {} and {} look like its data; name the one to read", slot.string(), entry.string());
    if (slot.empty()) slot = entry;
  }

  std::map<Key, DatasetFiles> found_;
  std::map<Key, SetFiles> validation_;
  std::set<fs::path> visited_;
};

void require_whole(const SetFiles& set) {
  require(set.labels.empty() || !set.inputs.empty(), "the images that go with {} are missing", set.labels.string());
  const FileName name(set.inputs);
  require(!name.is_array || !name.is_inputs || !set.labels.empty(), "the labels that go with {} are missing",
          set.inputs.string());
}

DatasetFiles only_dataset(const std::map<Search::Key, DatasetFiles>& found) {
  std::vector<DatasetFiles> candidates;
  for (const auto& [key, files] : found) candidates.push_back(files);
  // Stray tables, such as a list of class names, do not compete with a pair of training and test sets.
  const auto is_half = [](const DatasetFiles& files) {
    return files.train.inputs.empty() || files.test.inputs.empty();
  };
  if (!std::ranges::all_of(candidates, is_half)) std::erase_if(candidates, is_half);
  require(!candidates.empty(), "it holds no dataset: no IDX, CSV, NPY or NPZ files, and no folders of pictures");
  std::vector<std::string> names;
  for (const auto& [train, test] : candidates) {
    const SetFiles& set = train.inputs.empty() && train.labels.empty() ? test : train;
    names.push_back(set.inputs.empty() ? set.labels : set.inputs);
  }
  require(candidates.size() == 1, "it holds several datasets; name one of {}",
          fmt::format("{}", fmt::join(names, ", ")));
  return candidates[0];
}

}  // namespace

FileName::FileName(const fs::path& path) : is_table(has_table_name(path)) {
  std::string text = plain_name(path);
  std::ranges::replace_if(text, [](char letter) { return letter == '_' || letter == '.' || letter == ' '; }, '-');
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find('-', begin), text.size());
    const std::string_view word = std::string_view(text).substr(begin, end - begin);
    if (is_among(word, {"train", "training", "test", "testing", "t10k"})) {
      (word.starts_with("train") ? is_train : is_test) = true;
    } else if (is_among(word, {"val", "valid", "validation"})) {
      is_validation = true;
    } else if (is_among(word, {"images", "imgs", "x", "labels", "y"})) {
      (word == "labels" || word == "y" ? is_labels : is_inputs) = true;
    } else if (word.starts_with("idx") || is_among(word, {"ubyte", "npy", "npz"})) {
      is_array = !is_table;
    } else if (!is_array && !is_among(word, {"csv", "tsv", "txt"})) {
      family += word;
    }
  }
}

bool is_named_before(const fs::path& a, const fs::path& b) {
  const auto name = [](const fs::path& path) {
    return std::string_view(path.native()).substr(path.native().rfind('/') + 1);
  };
  const auto key = [](std::string_view text) { return std::pair(text.substr(0, text.rfind('.')).size(), text); };
  return key(name(a)) < key(name(b));
}

std::string plain_name(const fs::path& path) {
  const std::string name = lower_case((path.has_filename() ? path : path.parent_path()).filename().string());
  const bool is_packed =
      name.ends_with(".gz") || name.ends_with(".csv.zip") || name.ends_with(".tsv.zip") || name.ends_with(".txt.zip");
  return is_packed ? name.substr(0, name.rfind('.')) : name;
}

bool has_table_name(const fs::path& path) {
  return is_among(fs::path(plain_name(path)).extension().string(), {".csv", ".tsv", ".txt"});
}

bool has_picture_name(const fs::path& path) {
  return is_among(fs::path(plain_name(path)).extension().string(), {".png", ".jpg", ".jpeg"});
}

bool has_note_name(const fs::path& path) {
  const fs::path name = plain_name(path);
  return has_table_name(path) ||
         is_among(name.extension().string(), {".md", ".json", ".xml", ".yaml", ".yml", ".log", ".html"}) ||
         is_among(name.string(), {"readme", "license", "licence"});
}

std::vector<fs::path> visible_entries(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> entries;
  for (const fs::path& entry : fs::directory_iterator(folder, error)) {
    const std::string name = plain_name(entry);
    if (!name.starts_with('.') && !is_among(name, {"__macosx", "thumbs.db", "desktop.ini"})) entries.push_back(entry);
  }
  require(!error, "cannot list {}: {}", folder.string(), error.message());
  std::ranges::sort(entries);
  return entries;
}

DatasetFiles find_dataset(const fs::path& path) {
  std::error_code error;
  require(fs::exists(path, error), "there is no such file or folder");
  DatasetFiles files{{path, {}}, {}};
  Search search;
  if (fs::is_directory(path)) {
    if (!holds_class_folders(path)) {
      search.visit(path, kSearchDepth);
      files = only_dataset(search.datasets());
    }
  } else if (const FileName name(path); name.is_inputs || (name.is_array && name.is_labels)) {
    // One of several files stands for its family; a test file, for the test set alone.
    const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
    search.visit(folder, 1);
    for (const auto& [key, family] : search.datasets()) {
      const SetFiles& own = name.is_test ? family.test : family.train;
      const bool is_named = name.is_array || (own.inputs.filename() == path.filename() && !own.labels.empty());
      if (key.second == name.family && is_named) files = {name.is_test ? SetFiles() : family.train, family.test};
    }
    const SetFiles validation = search.validation_set({folder, name.family});
    if (validation.inputs.filename() == path.filename() || validation.labels.filename() == path.filename())
      files = {validation, {}};
  }
  require_whole(files.train);
  require_whole(files.test);
  return files;
}

}  // namespace backtape::data
