backtape_glob(sources *.cpp modules/*.cpp optim/*.cpp)
backtape_library(nn ${sources})
target_link_libraries(backtape_nn PUBLIC backtape::datasets)
