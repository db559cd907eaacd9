find_package(PkgConfig REQUIRED)
pkg_check_modules(BACKTAPE_FORMATS REQUIRED IMPORTED_TARGET GLOBAL ${BACKTAPE_FORMAT_MODULES})
find_path(BACKTAPE_CSV_DIR csv.h REQUIRED)
find_path(BACKTAPE_FAST_FLOAT_DIR fast_float/fast_float.h REQUIRED)

backtape_glob(sources *.cpp)
backtape_library(data ${sources})
target_link_libraries(backtape_data PUBLIC backtape::datasets PRIVATE PkgConfig::BACKTAPE_FORMATS csv)
target_include_directories(backtape_data SYSTEM PRIVATE ${BACKTAPE_CSV_DIR} ${BACKTAPE_FAST_FLOAT_DIR})

add_library(backtape INTERFACE)
add_library(backtape::backtape ALIAS backtape)
target_link_libraries(backtape INTERFACE backtape::nn backtape::data)
