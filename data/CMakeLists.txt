find_package(nlohmann_json 3.10 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(BACKTAPE_FORMATS REQUIRED IMPORTED_TARGET GLOBAL libdeflate zlib libzip libpng libturbojpeg libexif)
find_library(BACKTAPE_CSV_LIBRARY csv REQUIRED)
find_path(BACKTAPE_FAST_FLOAT_DIR fast_float/fast_float.h REQUIRED)

backtape_glob(sources *.cpp)
backtape_library(data ${sources})
target_link_libraries(backtape_data PUBLIC backtape::autograd
  PRIVATE PkgConfig::BACKTAPE_FORMATS ${BACKTAPE_CSV_LIBRARY} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_include_directories(backtape_data SYSTEM PRIVATE ${BACKTAPE_FAST_FLOAT_DIR})
