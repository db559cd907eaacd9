find_package(benchmark REQUIRED)
find_package(CLI11 2 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)

# The plain Eigen loops and the machine's peak, which the ops are measured against.
add_library(backtape_bench_native OBJECT ops/native.cpp)
target_compile_features(backtape_bench_native PRIVATE cxx_std_20)
target_include_directories(backtape_bench_native PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(backtape_bench_native PRIVATE benchmark::benchmark)
backtape_vectorize(backtape_bench_native bench_eigen ${BACKTAPE_NATIVE_FLAGS})
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC takes the unset vectors of its own AVX-512 intrinsics for faults of Eigen.
  target_compile_options(backtape_bench_native PRIVATE -Wno-maybe-uninitialized -Wno-uninitialized)
endif()

backtape_glob(sources *.cpp ops/*.cpp workloads/*.cpp)
list(FILTER sources EXCLUDE REGEX ops/native.cpp)
add_executable(backtape-bench ${sources})
target_include_directories(backtape-bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(backtape-bench PRIVATE
  backtape_bench_native backtape_op_table benchmark::benchmark nlohmann_json::nlohmann_json CLI11::CLI11)
