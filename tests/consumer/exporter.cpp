#include <backtape/data/files.h>
#include <backtape/nn.h>
#include <backtape/onnx.h>

namespace bt = backtape;

int main() {
  bt::nn::Sequential model{bt::nn::Linear(30, 20), bt::nn::ReLU()};
  bt::onnx::save(model, bt::zeros({1, 30}), "model.onnx");
  return bt::data::read_file("model.onnx").numel() > model.parameters()[0].nbytes() ? 0 : 1;
}
