#pragma once

// Tensors, their ops and their gradients: all of the target backtape::autograd.

#include <backtape/autograd/backward.h>
#include <backtape/autograd/linalg.h>
#include <backtape/autograd/memory.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/parallel.h>
#include <backtape/autograd/shard.h>
#include <backtape/autograd/tools/gradcheck.h>
#include <backtape/autograd/tools/observers.h>
#include <backtape/autograd/tools/tape_views.h>
#include <backtape/autograd/transforms/checkpoint.h>
#include <backtape/autograd/transforms/compile.h>
#include <backtape/autograd/transforms/functional.h>
#include <backtape/autograd/transforms/vmap.h>
