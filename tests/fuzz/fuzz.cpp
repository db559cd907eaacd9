// libFuzzer's entry point for the parser that FUZZ_TARGET names. An Error is a right answer to bad input.

#include <backtape/backtape.h>
#include <backtape/data/files.h>

namespace backtape::data {
namespace {

Tensor as_bytes(std::string_view text) { return tensor(std::vector<std::uint8_t>(text.begin(), text.end())); }

void use(const Tensor& array) {
  if (array.numel() > 0) sum(array);
  array.dim() <= 1 ? as_labels(array).indices : as_inputs(array);
}

[[maybe_unused]] void idx(std::string_view text) { use(parse_idx(as_bytes(text))); }
[[maybe_unused]] void npy(std::string_view text) { use(parse_npy(as_bytes(text))); }
[[maybe_unused]] void table(std::string_view text) { parse_table(text); }
[[maybe_unused]] void safetensors(std::string_view text) {
  for (const auto& [name, array] : parse_safetensors(as_bytes(text)).tensors) use(array);
}

}  // namespace
}  // namespace backtape::data

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  try {
    backtape::data::FUZZ_TARGET({reinterpret_cast<const char*>(bytes), size});
  } catch (const backtape::Error&) {
    return 0;
  }
  return 0;
}
