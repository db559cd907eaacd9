#pragma once

// The pieces that the report is made of.

#include <backtape/autograd/tensor.h>

#include <string>

namespace backtape::mnist::html {

/// Makes any text safe between tags and in quoted attributes.
std::string escaped(std::string_view text);

/// A whole page. It loads nothing, and runs nothing.
std::string page(std::string_view title, const std::string& body);

/// An <img> that holds a uint8 picture.
std::string image(const Tensor& picture, std::string_view description);

/// The first row is the header. Cells are HTML.
std::string table(const std::vector<std::vector<std::string>>& rows);

struct Series {
  std::string name;
  std::vector<double> values;  // one for each epoch
};
std::string line_chart(std::string_view title, const std::vector<Series>& lines);

}  // namespace backtape::mnist::html
