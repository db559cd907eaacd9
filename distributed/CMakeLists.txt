backtape_library(distributed world.cpp data_parallel.cpp)
target_link_libraries(backtape_distributed PUBLIC backtape::nn PRIVATE MPI::MPI_CXX)
