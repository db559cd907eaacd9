find_package(nlohmann_json 3.10 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(BACKTAPE_FORMATS REQUIRED IMPORTED_TARGET GLOBAL libdeflate)

backtape_glob(sources *.cpp)
backtape_library(data ${sources})
target_link_libraries(backtape_data PUBLIC backtape::autograd
  PRIVATE PkgConfig::BACKTAPE_FORMATS $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
