#pragma once

// The function table behind which all code for a particular instruction set sits. Every kernel runs
// on the calling thread, and counts sizes and strides in elements.

#include <backtape/autograd/dtype.h>
#include <backtape/autograd/ops/update.h>

#include <cstddef>

namespace backtape::kernels {

enum class Unary : std::uint8_t {
#define BACKTAPE_UNARY(name, ...) name,
#include <backtape/autograd/cpu/formulas.inc>
  Count
};

// clang-format off
enum class Binary : std::uint8_t {
  Add, Sub, Mul, Div, Eq, Ne, Lt, Le, Pow, Minimum, Maximum, Atan2, Fmod, Remainder, LogAddExp, Count
};
// clang-format on
enum class Reduction : std::uint8_t { Sum, SumOfSquares, Product, Min, Max, Count };

/// The reduction that joins the results of another's parts.
constexpr Reduction of_parts(Reduction first) { return first == Reduction::SumOfSquares ? Reduction::Sum : first; }

/// out[i] = f(in[0][i], in[1][i], ...) over contiguous arrays; `out` may be one of the inputs.
using MapKernel = void (*)(int64_t count, void* out, const void* const* in, double parameter);

/// A strided 2-D block of memory.
struct Block {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  Block transposed() const { return {data, column_stride, row_stride}; }
};

/// c[m, n] = a[m, k] b[k, n] + bias[n].
struct Product {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Block a{};
  Block b{};
  Block c{};  // its column stride is 1
  const void* bias = nullptr;
  /// If set, a[i, j] lies at a.data + row_offsets[i] + column_offsets[j]: a convolution's windows, unbuilt.
  const int64_t* row_offsets = nullptr;
  const int64_t* column_offsets = nullptr;
  bool accumulates = false;  // adds to c, in place of the bias
  /// If set, b is packed: panels of `panel_width` columns, filled up with zeros, start so many elements apart.
  int64_t panel_step = 0;
  bool subtracts = false;  // takes the product from c or the bias
};

/// A window that slides over volumes whose channels are last in memory. An image has a depth of 1.
struct Window {
  struct Axis {
    int64_t size = 1, result = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;
  };
  int64_t channels;
  Axis axes[3];
};

/// Rows of `width` elements, at `offsets` from `data`.
struct Runs {
  void* data;
  const int64_t* offsets;
  int64_t count;
  int64_t width;
};

/// Contiguous rows of a normalization, with what belongs to each column. Each kernel reads what it needs.
struct Normalization {
  int64_t rows = 0;
  int64_t columns = 0;
  const void* x = nullptr;
  const void* grad = nullptr;
  void* out = nullptr;
  const void* mean = nullptr;
  const void* scale = nullptr;
  const void* shift = nullptr;
  const void* grad_scale = nullptr;
  void* sums = nullptr;  // [2, columns]
  double eps = 0;
  bool is_centred = true;  // unlike an RMS norm
};

/// The linear maps of Winograd's F(2 × 2, 3 × 3): to its 16 positions from a patch of 4 × 4 inputs, 3 × 3 weights or 2
/// × 2 gradients, and back to 2 × 2 results or 3 × 3 gradients.
enum class WinogradMap : std::uint8_t { FromInput, FromWeight, FromGradient, ToResult, ToWeight, Count };

/// One patch, for `count` adjacent channels.
struct WinogradPatch {
  float* pixels[16];  // in row-major order
  float* positions;
  int64_t position_step;
  int64_t panel_step;  // among the positions, from one `panel_width` of channels to the next
  int64_t count;
  const float* bias;  // of a result, or null
};

/// One step of an LSTM or a GRU, for some rows and some of their units. A row of a state has `hidden` units, and a row
/// of gates as many for each gate.
struct CellStep {
  int64_t rows = 0;
  int64_t units = 0;
  int64_t hidden = 0;
  void* from_input = nullptr;  // the input's share of the gates; in backward, its gradient
  void* from_state = nullptr;  // in backward of a GRU, the gradient of the state's share
  void* kept = nullptr;        // four gates: forward finds the state's share there, and leaves what backward reads
  void* before = nullptr;      // an LSTM's c, or a GRU's h
  void* c = nullptr;
  void* h = nullptr;  // in backward, its gradient
  void* grad_c = nullptr;
  void* grad_before = nullptr;  // added to
};
enum class Cell : std::uint8_t { Lstm, Gru, Count };

/// The arguments of `fused_update_`. A moment may be null.
struct Update {
  void* weights = nullptr;
  const void* gradient = nullptr;
  void* first_moment = nullptr;
  void* second_moment = nullptr;
  UpdateOptions options;
};
enum class UpdateRule : std::uint8_t { Sgd, RmsProp, Adam, Count };

/// What the register machine does. The multiply-adds round twice, as the two ops that they stand for do.
enum class Opcode : std::uint8_t {
  Add,
  Sub,
  Mul,
  Div,
  Neg,
  MulAdd,
  MulSub,
  NegMulAdd,
  Eq,
  Ne,
  Lt,
  Le,
  Where,
  Gather,  // the next instruction's four words are the bytes at which the lanes lie
  Call,    // of function c, on a and b
  Stop,
  Same,  // these two are formulas that become other instructions, or none
  Square
};

constexpr Opcode opcode_of(Binary op) {
  using enum Opcode;
  constexpr Opcode kInOrder[] = {Add, Sub, Mul, Div, Eq, Ne, Lt, Le};
  return op <= Binary::Le ? kInOrder[static_cast<int>(op)] : Call;
}

/// Each register has this many lanes. A single number fills them all, and a truth value is 0 or 1.
inline constexpr int kMachineLanes = 4;

/// Operands are distances in bytes from the first register. The result's shares a word with the opcode.
struct Instruction {
  std::uint32_t result_and_opcode;
  std::uint32_t a, b, c;
};

struct MachineFunction {
  MapKernel kernel;
  double parameter;
  bool is_single;  // its operands are single numbers
};

/// One move of a chain of arithmetic, whose running value stays in the processor's registers.
struct Link {
  enum Op : std::uint8_t { Load, Add, Sub, SubFrom, Mul, Div, DivInto, Neg, Square, Store } op;
  std::uint32_t operand;
};

/// Adjacent elements, or one that stands for all.
struct ChainOperand {
  void* data;
  bool is_single;
};

inline constexpr int64_t kMostSubstituted = 12;

/// An array indexed by an enumeration.
template <class Key, class Value, int kCount = static_cast<int>(Key::Count)>
struct EnumArray {
  Value values[kCount] = {};
  [[gnu::always_inline]] Value& operator[](Key key) { return values[static_cast<int>(key)]; }
  [[gnu::always_inline]] const Value& operator[](Key key) const { return values[static_cast<int>(key)]; }
};

/// The kernels for one element type; those that make no sense for it are null.
struct Kernels {
  EnumArray<Unary, MapKernel> unary;
  EnumArray<Unary, MapKernel> unary_gradient;  // of (g, kept)
  EnumArray<Binary, MapKernel> binary;
  EnumArray<DType, MapKernel, kDTypeCount> cast_to;
  EnumArray<DType, MapKernel, kDTypeCount> scale_to;  // a cast to a float type, times the parameter
  MapKernel where = nullptr;                          // of (bool, a, b)
  MapKernel clamp = nullptr;                          // of (x, low, high)
  MapKernel lerp = nullptr;                           // of (start, end, weight)
  void (*copy)(int64_t rows, int64_t columns, Block to, Block from) = nullptr;

  /// Reduce a [rows, columns] block with adjacent columns to one value a row, or one a column.
  using Reduce = void (*)(int64_t rows, int64_t columns, const void* in, int64_t row_stride, void* out);
  EnumArray<Reduction, Reduce> reduce_each_row;
  EnumArray<Reduction, Reduce> reduce_each_column;

  void (*multiply)(const Product& product) = nullptr;
  int64_t panel_width = 0;
  /// Packs b[k, n] into panels that lie k × panel_width apart.
  void (*pack)(int64_t k, int64_t n, Block b, void* panels) = nullptr;
  /// For n = 1, where b and each row of a are contiguous.
  void (*multiply_vector)(const Product& product) = nullptr;

  /// Over contiguous rows; `out` may be an input. The gradients take the forward result.
  void (*softmax)(int64_t rows, int64_t columns, const void* in, void* out, bool log) = nullptr;
  void (*softmax_gradient)(int64_t rows, int64_t columns, const void* grad, const void* result, void* out,
                           bool log) = nullptr;
  /// Each row's −log softmax at its label, and that loss's slopes: the softmax, less 1 at the label.
  void (*cross_entropy)(int64_t rows, int64_t columns, const void* in, const int64_t* labels, void* losses,
                        void* slopes) = nullptr;

  /// out[c] = Σ over the runs i of run i's [c] times factors[i, c].
  void (*weighted_sum)(const Runs& runs, const void* factors, void* out) = nullptr;
  /// Run i gains terms[i], times `factor` element by element if that is set.
  void (*add_to_runs)(const Runs& runs, const void* terms, const void* factor) = nullptr;
  /// One image. `taps` numbers each winner's place in its window, in the element type.
  void (*max_pool)(const Window& window, const void* image, void* result, void* taps) = nullptr;
  void (*max_pool_gradient)(const Window& window, const void* grad, const void* taps, void* image) = nullptr;

  using Normalize = void (*)(const Normalization& rows);
  Normalize layer_norm = nullptr;           // out = (x − its row's mean) / its deviation · scale + shift
  Normalize layer_norm_gradient = nullptr;  // out for x, and sums for scale and shift
  Normalize column_moments = nullptr;       // sums = Σ g · (x − mean) and Σ g, where g is grad, or else x − mean
  Normalize column_affine = nullptr;        // out = (x − mean) · scale + shift, plus grad · grad_scale if set

  // The unblocked steps of factorizations, in place, on column-major blocks whose columns lie `stride` apart.
  /// Of the lower triangle. It returns false if a pivot is not positive.
  bool (*cholesky)(int64_t size, void* a, int64_t stride) = nullptr;
  void (*lu)(int64_t rows, int64_t columns, void* a, int64_t stride, int* swaps) = nullptr;
  void (*householder)(int64_t rows, int64_t columns, void* a, int64_t stride, void* factors) = nullptr;
  /// Solves a x = b for a lower triangle of at most kMostSubstituted rows. b's columns are adjacent.
  void (*substitute)(int64_t size, int64_t columns, Block a, bool has_unit_diagonal, Block b) = nullptr;

  EnumArray<Cell, void (*)(const CellStep& step)> cell;
  EnumArray<Cell, void (*)(const CellStep& step)> cell_gradient;

  /// A map back returns whether all that it wrote is finite.
  EnumArray<WinogradMap, bool (*)(const WinogradPatch& patch)> winograd;

  void (*run_chain)(const Link* first, const Link* end, const ChainOperand* operands, int64_t count) = nullptr;
  /// Runs up to the next Stop, and returns the instruction after that.
  const Instruction* (*run_machine)(const Instruction* first, std::byte* registers,
                                    const MachineFunction* functions) = nullptr;

  EnumArray<UpdateRule, void (*)(const Update& update, int64_t begin, int64_t end)> update;
};

struct Table {
  const char* instruction_set = nullptr;
  EnumArray<DType, Kernels, kDTypeCount> of;
};

/// The best table that this processor can run.
Table choose_table();

inline Table& table() {
  static Table chosen = choose_table();
  return chosen;
}

inline const Kernels& of(DType type) { return table().of[type]; }

}  // namespace backtape::kernels
