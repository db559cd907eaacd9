#pragma once

// The pool that tensors and the tape take their memory from, so that a warmed-up step never calls malloc.

#include <backtape/autograd/detail/pool.h>

namespace backtape {

/// Returns the pool's idle memory to the system.
void empty_cache();

/// Bytes that the calling thread has taken from the pool and not given back.
std::int64_t memory_allocated();

/// Bytes that lie idle in the shared pool.
std::int64_t memory_cached();

/// A std::vector in the pool's memory.
template <class T>
using PooledVector = pool::Vector<T>;

}  // namespace backtape
