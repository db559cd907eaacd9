find_package(fmt 9 REQUIRED)
find_package(Threads REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_path(BACKTAPE_HIGHWAY_DIR hwy/highway.h REQUIRED)  # only its headers are used

backtape_glob(sources *.cpp ops/*.cpp tools/*.cpp kernels/*.cpp)
backtape_library(autograd ${sources})
target_link_libraries(backtape_autograd PUBLIC fmt::fmt PRIVATE Threads::Threads)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT BACKTAPE_SANITIZE)
  set_target_properties(backtape_autograd PROPERTIES UNITY_BUILD OFF)  # in joined files GCC inlines less
endif()

# Compiles kernels/simd for one instruction set. Eigen gets a namespace of its own there, so that the
# linker cannot merge it with a user's copy that was built for another.
function(backtape_kernels isa)
  backtape_glob(sources kernels/simd/*.cpp)
  add_library(backtape_kernels_${isa} OBJECT ${sources})
  target_compile_features(backtape_kernels_${isa} PRIVATE cxx_std_20)
  target_include_directories(backtape_kernels_${isa} PRIVATE ${BACKTAPE_INCLUDE_DIRS})
  target_include_directories(backtape_kernels_${isa} SYSTEM PRIVATE ${BACKTAPE_HIGHWAY_DIR})
  target_link_libraries(backtape_kernels_${isa} PRIVATE Eigen3::Eigen)
  target_compile_definitions(backtape_kernels_${isa} PRIVATE
    BACKTAPE_ISA=${isa} Eigen=backtape_eigen_${isa} EIGEN_NO_DEBUG HWY_COMPILE_ONLY_STATIC
    "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")  # their vectors have no size
  # Only the formulas decide where a multiply and an add fuse, so every copy of a loop rounds alike.
  target_compile_options(backtape_kernels_${isa} PRIVATE ${ARGN} -ffp-contract=off -fno-math-errno -fno-trapping-math)
  if(NOT BACKTAPE_SANITIZE)
    target_compile_options(backtape_kernels_${isa} PRIVATE -O3)  # also in a debug build
  endif()
  set_target_properties(backtape_kernels_${isa} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_sources(backtape_autograd PRIVATE $<TARGET_OBJECTS:backtape_kernels_${isa}>)
  set(kernel_sets "${kernel_sets} BACKTAPE_SET(${isa})" PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Every such processor has NEON. Highway inlines only where AES is allowed, which the kernels never use.
  backtape_kernels(neon -march=armv8-a+crypto)
elseif(NOT BACKTAPE_PORTABLE)
  set(BACKTAPE_KERNEL_FLAGS "-march=native" CACHE STRING "Flags that choose the kernels' instruction set")
  separate_arguments(flags UNIX_COMMAND "${BACKTAPE_KERNEL_FLAGS}")
  backtape_kernels(native ${flags})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Without AES and CLMUL, Highway would silently settle for SSSE3.
  backtape_kernels(avx512 -march=x86-64-v4 -maes -mpclmul)
  backtape_kernels(avx2 -march=x86-64-v3 -maes -mpclmul)
  backtape_kernels(baseline -mssse3)
else()
  backtape_kernels(baseline)
endif()
set_source_files_properties(kernels/table.cpp PROPERTIES COMPILE_DEFINITIONS "BACKTAPE_KERNEL_SETS=${kernel_sets}")
