find_package(benchmark REQUIRED)
find_package(CLI11 2 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)

backtape_glob(sources *.cpp ops/*.cpp workloads/*.cpp)
add_executable(backtape-bench ${sources})
target_include_directories(backtape-bench PRIVATE ${PROJECT_SOURCE_DIR})
set_source_files_properties(ops/native.cpp PROPERTIES
  COMPILE_OPTIONS "-march=native" COMPILE_DEFINITIONS "Eigen=bench_eigen" SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(backtape-bench PRIVATE backtape_op_table benchmark::benchmark nlohmann_json::nlohmann_json CLI11::CLI11 Eigen3::Eigen)
