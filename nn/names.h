#pragma once

// Choosing from a table by a name that a user typed.

#include <backtape/autograd/error.h>

#include <cctype>
#include <string>

namespace backtape::nn {

/// The entry whose lower-case `name` matches in any letter case; otherwise an error that lists the names.
template <class Entry, std::size_t kCount>
const Entry& find_by_name(const Entry (&table)[kCount], std::string_view name, std::string_view kind) {
  std::string lower;
  for (const char letter : name) lower += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  std::string known;
  for (const Entry& entry : table) {
    if (entry.name == lower) return entry;
    known += (known.empty() ? "" : ", ") + std::string(entry.name);
  }
  fail("there is no {} named \"{}\"; choose from {}", kind, name, known);
}

}  // namespace backtape::nn
