find_package(benchmark REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)

backtape_glob(sources *.cpp ops/*.cpp workloads/*.cpp)
add_executable(backtape-bench ${sources})
target_include_directories(backtape-bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(backtape-bench PRIVATE backtape::backtape benchmark::benchmark_main Eigen3::Eigen)
