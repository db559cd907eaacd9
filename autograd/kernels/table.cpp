#include <backtape/autograd/kernels/table.h>

namespace backtape::kernels {

namespace native {
void fill(Table& table);
}

Table choose_table() {
  Table table;
  native::fill(table);
  return table;
}

}  // namespace backtape::kernels
