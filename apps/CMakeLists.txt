backtape_find(CLI11 2)
find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(nlohmann_json REQUIRED)

if(BACKTAPE_SANITIZE)
  add_compile_options(-O0)  # optimizing the instrumented argument and JSON parsers takes minutes
else()
  add_compile_options($<$<CONFIG:Release>:-O1>)  # the apps' time is in the library, and their build's in those parsers
endif()
if(BUILD_SHARED_LIBS)
  set(CMAKE_INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
endif()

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
if(TARGET backtape::distributed)
  target_link_libraries(backtape_mnist PRIVATE backtape::distributed)
  set_source_files_properties(mnist/ranks.cpp PROPERTIES COMPILE_DEFINITIONS BACKTAPE_WITH_MPI)
endif()
add_executable(backtape-mnist mnist/main.cpp)
target_link_libraries(backtape-mnist PRIVATE backtape_mnist)

add_executable(backtape-spiral spiral/main.cpp)
target_link_libraries(backtape-spiral PRIVATE backtape_app)

backtape_glob(sources examples/*.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(example-${name} ${source})
  target_link_libraries(example-${name} PRIVATE backtape::backtape)
  list(APPEND examples example-${name})
endforeach()
set(BACKTAPE_EXAMPLES ${examples} PARENT_SCOPE)
