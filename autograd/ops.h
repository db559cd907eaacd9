#pragma once

// Every op, and `record` for writing more.

#include <backtape/autograd/custom_op.h>
#include <backtape/autograd/ops/arithmetic.h>
#include <backtape/autograd/ops/attention.h>
#include <backtape/autograd/ops/convolution.h>
#include <backtape/autograd/ops/diagonals.h>
#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/gather.h>
#include <backtape/autograd/ops/indexing.h>
#include <backtape/autograd/ops/inplace.h>
#include <backtape/autograd/ops/joining.h>
#include <backtape/autograd/ops/logic.h>
#include <backtape/autograd/ops/matmul.h>
#include <backtape/autograd/ops/normalization.h>
#include <backtape/autograd/ops/pooling.h>
#include <backtape/autograd/ops/random.h>
#include <backtape/autograd/ops/ranking.h>
#include <backtape/autograd/ops/recurrence.h>
#include <backtape/autograd/ops/reductions.h>
#include <backtape/autograd/ops/resampling.h>
#include <backtape/autograd/ops/softmax.h>
#include <backtape/autograd/ops/unary.h>
#include <backtape/autograd/ops/update.h>
#include <backtape/autograd/ops/views.h>
