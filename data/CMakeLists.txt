backtape_glob(sources *.cpp)
backtape_library(datasets ${sources})
target_link_libraries(backtape_datasets PUBLIC backtape::autograd PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
