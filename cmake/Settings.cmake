# Compiler settings, and the helpers that every folder builds its targets with.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  add_compile_options(-Wall -Wextra -Wpedantic)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    add_compile_options(-Wno-restrict)  # GCC 12 warns falsely inside std::string
  elseif(CMAKE_CXX_COMPILER_ID MATCHES Clang)
    add_compile_options(-Wno-deprecated-declarations)  # and Clang inside libstdc++ 12's stable_sort
  endif()
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(BACKTAPE_SANITIZE)
  add_compile_options(-fsanitize=${BACKTAPE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${BACKTAPE_SANITIZE})
  add_compile_definitions(BACKTAPE_SANITIZED _GLIBCXX_ASSERTIONS)
  if(BACKTAPE_SANITIZE MATCHES address)
    add_compile_definitions(BACKTAPE_NO_RECYCLING)
  endif()
endif()

# Headers sit beside their sources. Links in the build tree let them be included as <backtape/...>.
set(BACKTAPE_INCLUDE_DIRS ${PROJECT_SOURCE_DIR}/include ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/backtape)
foreach(folder autograd data nn distributed onnx)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${PROJECT_BINARY_DIR}/include/backtape/${folder} SYMBOLIC)
endforeach()

set(BACKTAPE_KERNEL_FLAGS "-march=native" CACHE STRING "Flags that choose the kernels' instruction set")
separate_arguments(BACKTAPE_NATIVE_FLAGS UNIX_COMMAND "${BACKTAPE_KERNEL_FLAGS}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(PREPEND BACKTAPE_NATIVE_FLAGS -mssse3)  # the least that the kernels are written for
endif()

# backtape_vectorize(TARGET NAMESPACE FLAG...) compiles a target's Highway and Eigen code for one instruction set.
# Eigen gets a namespace of its own, so that the linker cannot merge it with a copy that was built for another.
function(backtape_vectorize target namespace)
  target_include_directories(${target} SYSTEM PRIVATE ${BACKTAPE_HIGHWAY_DIR})
  target_link_libraries(${target} PRIVATE Eigen3::Eigen)
  target_compile_definitions(${target} PRIVATE Eigen=${namespace} EIGEN_NO_DEBUG HWY_COMPILE_ONLY_STATIC
    HWY_DISABLE_PCLMUL_AES  # or Highway would settle for SSSE3 where the flags lack these, which we never use
    "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")  # their vectors have no size
  target_compile_options(${target} PRIVATE ${ARGN})
endfunction()

# backtape_library(NAME SOURCE...) makes the target backtape::NAME.
function(backtape_library name)
  add_library(backtape_${name} ${ARGN})
  add_library(backtape::${name} ALIAS backtape_${name})
  target_compile_features(backtape_${name} PUBLIC cxx_std_20)
  target_include_directories(backtape_${name} PUBLIC
    "$<BUILD_INTERFACE:${BACKTAPE_INCLUDE_DIRS}>" $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  if(NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
    target_compile_options(backtape_${name} PRIVATE $<$<CONFIG:>:-O2>)  # in a project that names no build type
  endif()
  set_target_properties(backtape_${name} PROPERTIES
    EXPORT_NAME ${name} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} INSTALL_RPATH $ORIGIN)
endfunction()

# backtape_glob(VARIABLE PATTERN...) lists sources, and notices new ones at the next build.
macro(backtape_glob variable)
  file(GLOB ${variable} CONFIGURE_DEPENDS ${ARGN})
endmacro()
