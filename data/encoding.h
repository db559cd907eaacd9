#pragma once

// The number types that array files store, and the tensors that hold them without loss.

#include <backtape/autograd/tensor.h>

namespace backtape::data {

struct Encoding {
  /// NumPy's letters, and one for bfloat16.
  enum Kind : char {
    Bool = 'b',
    Unsigned = 'u',
    Signed = 'i',
    Float = 'f',
    BrainFloat = 'B',
    Unicode = 'U',
    Bytes = 'S'
  };

  Kind kind;
  int64_t size;
  bool big_endian = false;

  bool operator==(const Encoding&) const = default;
};

/// How a tensor's own elements are stored.
Encoding encoding_of(DType type);

/// The row-major array that fills `bytes` from `offset` to its end. Integers other than uint8 become
/// int64, and 16-bit floats float32. Where it can, it converts in place and shares the memory.
Tensor decode(const Tensor& bytes, int64_t offset, Encoding encoding, const Shape& shape);

}  // namespace backtape::data
