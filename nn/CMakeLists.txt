backtape_glob(sources *.cpp layers/*.cpp)
backtape_library(nn ${sources})
target_link_libraries(backtape_nn PUBLIC backtape::data)

add_library(backtape INTERFACE)
add_library(backtape::backtape ALIAS backtape)
target_link_libraries(backtape INTERFACE backtape::nn)
