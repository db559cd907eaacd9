#pragma once

// Which files in a folder make up a dataset, judged by their names.

#include <filesystem>
#include <vector>

namespace backtape::data {

/// What a name such as "emnist-letters-train-images-idx3-ubyte.gz" or "x_test" says.
struct FileName {
  explicit FileName(const std::filesystem::path& path);

  std::string family;  // the words that tell one dataset from another
  bool is_train = false;
  bool is_test = false;
  bool is_validation = false;
  bool is_inputs = false;
  bool is_labels = false;
  bool is_array = false;
  bool is_table;
};

/// Where one set of examples is stored.
struct SetFiles {
  std::filesystem::path inputs;  // an array, a table, an archive or a folder of classes
  std::filesystem::path labels;  // empty if the inputs bring their own
};

struct DatasetFiles {
  SetFiles train;
  SetFiles test;
};

/// Throws if the folder holds no dataset, half of one, or several.
DatasetFiles find_dataset(const std::filesystem::path& path);

/// A folder's entries in order, without hidden ones and the litter of file managers.
std::vector<std::filesystem::path> visible_entries(const std::filesystem::path& folder);

/// Shorter names come first, which puts 2.png before 10.png.
bool is_named_before(const std::filesystem::path& a, const std::filesystem::path& b);

/// The name in lower case, without ".gz", and without ".zip" after a table's name.
std::string plain_name(const std::filesystem::path& path);

bool has_table_name(const std::filesystem::path& path);
bool has_picture_name(const std::filesystem::path& path);
/// Text that is kept beside pictures, such as notes.txt.
bool has_note_name(const std::filesystem::path& path);

}  // namespace backtape::data
