#pragma once

// Everything but <backtape/eigen.h>: all of the target backtape::backtape.

#include <backtape/data/formats/csv.h>
#include <backtape/data/formats/dataset_files.h>
#include <backtape/data/formats/gzip.h>
#include <backtape/data/formats/idx.h>
#include <backtape/data/formats/numpy.h>
#include <backtape/data/formats/picture_folders.h>
#include <backtape/data/formats/pictures.h>
#include <backtape/data/formats/table.h>
#include <backtape/nn.h>
