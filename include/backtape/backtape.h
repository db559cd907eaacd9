#pragma once

// Everything but <backtape/eigen.h>.

#include <backtape/autograd.h>
#include <backtape/data/augmentation.h>
#include <backtape/data/dataset_files.h>
#include <backtape/data/files.h>
#include <backtape/data/handwriting.h>
#include <backtape/data/idx.h>
#include <backtape/data/loader.h>
#include <backtape/data/numpy.h>
#include <backtape/data/pictures.h>
#include <backtape/data/safetensors.h>
#include <backtape/data/spiral.h>
#include <backtape/data/table.h>
#include <backtape/nn/containers.h>
#include <backtape/nn/init.h>
#include <backtape/nn/layers/activations.h>
#include <backtape/nn/layers/attention.h>
#include <backtape/nn/layers/basic.h>
#include <backtape/nn/layers/convolution.h>
#include <backtape/nn/layers/normalization.h>
#include <backtape/nn/layers/recurrent.h>
#include <backtape/nn/losses.h>
#include <backtape/nn/network.h>
#include <backtape/nn/optimizers.h>
#include <backtape/nn/saving.h>
#include <backtape/nn/schedules.h>
#include <backtape/nn/train.h>
