find_package(CLI11 2 REQUIRED)
find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(nlohmann_json REQUIRED)

backtape_glob(sources common/*.cpp)
add_library(backtape_app STATIC ${sources})
target_include_directories(backtape_app PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(backtape_app PRIVATE BACKTAPE_VERSION="${PROJECT_VERSION}")
target_link_libraries(backtape_app PUBLIC backtape::backtape CLI11::CLI11 nlohmann_json::nlohmann_json)

# All of backtape-mnist but main(), so that the tests can call it.
backtape_glob(sources mnist/*.cpp)
list(FILTER sources EXCLUDE REGEX main.cpp)
add_library(backtape_mnist STATIC ${sources})
target_link_libraries(backtape_mnist PUBLIC backtape_app PRIVATE CURL::libcurl OpenSSL::Crypto Eigen3::Eigen)
add_executable(backtape-mnist mnist/main.cpp)
target_link_libraries(backtape-mnist PRIVATE backtape_mnist)
