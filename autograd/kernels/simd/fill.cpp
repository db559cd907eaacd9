#include <backtape/autograd/kernels/simd/pack.h>

#include <hwy/targets.h>

namespace backtape::kernels::BACKTAPE_ISA {

void fill(Table& table) {
  table.instruction_set = hwy::TargetName(HWY_TARGET);
  add_elementwise(table);
  add_copies(table);
  add_reductions(table);
  add_products(table);
  add_softmax(table);
  add_windows(table);
  add_normalizations(table);
  add_updates(table);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
