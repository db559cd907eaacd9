#pragma once

// Models, their training and their saving, with datasets in memory: all of the target backtape::nn.

#include <backtape/autograd.h>
#include <backtape/data/augmentation.h>
#include <backtape/data/files.h>
#include <backtape/data/loader.h>
#include <backtape/data/safetensors.h>
#include <backtape/data/spiral.h>
#include <backtape/nn/averaging.h>
#include <backtape/nn/init.h>
#include <backtape/nn/losses.h>
#include <backtape/nn/modules/activations.h>
#include <backtape/nn/modules/attention.h>
#include <backtape/nn/modules/basic.h>
#include <backtape/nn/modules/containers.h>
#include <backtape/nn/modules/convolution.h>
#include <backtape/nn/modules/normalization.h>
#include <backtape/nn/modules/recurrent.h>
#include <backtape/nn/modules/transformer.h>
#include <backtape/nn/names.h>
#include <backtape/nn/network.h>
#include <backtape/nn/optim/lbfgs.h>
#include <backtape/nn/optim/optimizers.h>
#include <backtape/nn/optim/schedules.h>
#include <backtape/nn/saving.h>
#include <backtape/nn/train.h>
