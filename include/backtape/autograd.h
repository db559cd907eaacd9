#pragma once

// Tensors, their ops and their gradients: all of the target backtape::autograd.

#include <backtape/autograd/backward.h>
#include <backtape/autograd/kernels/parallel.h>
#include <backtape/autograd/kernels/pool.h>
#include <backtape/autograd/ops.h>
