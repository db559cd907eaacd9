cmake_minimum_required(VERSION 3.22)
project(backtape VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Tape-based automatic differentiation and neural networks for the CPU")

option(BACKTAPE_BUILD_NN "Build backtape::data and backtape::nn" ON)
option(BACKTAPE_BUILD_APPS "Build the apps and examples" ${PROJECT_IS_TOP_LEVEL})
option(BACKTAPE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(BACKTAPE_BUILD_BENCHMARKS "Build backtape-bench" ${PROJECT_IS_TOP_LEVEL})
set(BACKTAPE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

include(cmake/Settings.cmake)

add_subdirectory(autograd)
if(BACKTAPE_BUILD_NN)
  add_subdirectory(data)
  add_subdirectory(nn)
endif()
