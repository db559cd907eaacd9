#include <backtape/autograd/cpu/features.h>
#include <backtape/autograd/cpu/simd/pack.h>

#if (defined(__AVX2__) && HWY_TARGET > HWY_AVX2) || (defined(__AVX512F__) && HWY_TARGET > HWY_AVX3)
#error "BACKTAPE_KERNEL_FLAGS names only a part of an instruction set: use -march=x86-64-v3, v4 or native"
#endif

namespace backtape::kernels::BACKTAPE_ISA {

// A macro that is defined expands to a digit, and one that is not to its own name.
#define BACKTAPE_SPELLED(text) #text
#define BACKTAPE_IS_USED(macro, name) BACKTAPE_SPELLED(macro)[0] == '1',
extern const bool kUsesFeature[] = {BACKTAPE_FEATURES(BACKTAPE_IS_USED) false};

void fill(Table& table) {
  table.instruction_set = HWY_ARCH_ARM             ? "NEON"
                          : HWY_TARGET <= HWY_AVX3 ? "AVX-512"
                          : HWY_TARGET == HWY_AVX2 ? "AVX2"
                          : HWY_TARGET == HWY_SSE4 ? "SSE4"
                                                   : "SSSE3";
  add_elementwise(table);
  add_copies(table);
  add_reductions(table);
  add_products(table);
  add_softmax(table);
  add_windows(table);
  add_normalizations(table);
  add_cells(table);
  add_winograd(table);
  add_factorizations(table);
  add_updates(table);
  add_chains(table);
  add_machine(table);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
