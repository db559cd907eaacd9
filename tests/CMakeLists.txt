find_package(GTest REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(ZLIB REQUIRED)
include(GoogleTest)

add_library(backtape_test_support STATIC support/support.cpp)
target_include_directories(backtape_test_support PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(backtape_test_support PUBLIC backtape::backtape GTest::gmock GTest::gtest_main Eigen3::Eigen
  ZLIB::ZLIB)
target_compile_definitions(backtape_test_support PUBLIC
  BACKTAPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" BACKTAPE_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_compile_options(backtape_test_support PUBLIC -O0)  # the tests' own code only has to compile quickly

# Each folder is one program.
function(backtape_tests folder)
  backtape_glob(sources ${folder}/*.cpp)
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE backtape_test_support ${ARGN})
  set_target_properties(test_${folder} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  gtest_discover_tests(test_${folder} TEST_PREFIX ${folder}. DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES TEST_FILTER -Op.*
                       PROPERTIES LABELS ${folder} TIMEOUT 600)
endfunction()

add_test(NAME layout.IncludesPointOneWay
         COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/Layout.cmake)

backtape_tests(autograd backtape_op_table)
# A process for each row and property of the op table would take longer to start than to run.
foreach(shard RANGE 6)
  add_test(NAME autograd.Op.${shard} COMMAND test_autograd --gtest_filter=Op.* --gtest_brief=1)
  set_tests_properties(autograd.Op.${shard} PROPERTIES
    LABELS autograd TIMEOUT 600 ENVIRONMENT "GTEST_TOTAL_SHARDS=7;GTEST_SHARD_INDEX=${shard}")
endforeach()
backtape_tests(transforms)
backtape_tests(threads)
backtape_tests(nn backtape_op_table)
backtape_tests(data PkgConfig::BACKTAPE_FORMATS turbojpeg)
if(NOT BACKTAPE_SANITIZE)
  backtape_tests(memory)  # it replaces malloc, as the sanitizers do
endif()
if(BACKTAPE_BUILD_APPS)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib)
  backtape_tests(apps backtape_mnist PkgConfig::HTTPLIB turbojpeg)
  add_dependencies(test_apps backtape-mnist backtape-spiral ${BACKTAPE_EXAMPLES})
  if(TARGET backtape::onnx)
    backtape_tests(onnx backtape::onnx ${BACKTAPE_ONNX_LIBRARY} backtape_op_table backtape_mnist)
    add_dependencies(test_onnx backtape-mnist)
  endif()
  if(TARGET backtape::distributed)
    backtape_tests(distributed backtape::distributed)
    add_dependencies(test_distributed backtape-mnist)
  endif()
  if(TARGET backtape::distributed AND TARGET backtape::onnx)
    backtape_glob(pages ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
    add_custom_command(OUTPUT docs.cpp DEPENDS ${pages} docs/Extract.cmake VERBATIM
      COMMAND ${CMAKE_COMMAND} "-DPAGES=${pages}" -DOUTPUT=docs.cpp -P ${CMAKE_CURRENT_SOURCE_DIR}/docs/Extract.cmake)
    backtape_tests(docs backtape::distributed backtape::onnx)
    target_sources(test_docs PRIVATE docs.cpp)
    set_source_files_properties(docs.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
endif()
