#pragma once

// Tables of numbers in CSV or TSV, as docs/data.md describes them.

#include <backtape/data/examples.h>
#include <backtape/data/path.h>

namespace backtape::data {

/// Plain or gzipped. `label` is the label's column: its name, "first", "last" or "none". By default it is
/// detected, and a table that is only the pixels of square pictures has none.
Examples read_table(const Path& path, const std::string& label = {});

/// The same for text in memory.
Examples parse_table(std::string_view text, const std::string& label = {});

/// How many columns a table has, apart from an index.
int64_t count_columns(const Path& path);

}  // namespace backtape::data
