backtape_find(fmt 9)
find_package(Threads REQUIRED)
backtape_find(Eigen3 3.4 NO_MODULE)
find_path(BACKTAPE_HIGHWAY_DIR hwy/highway.h REQUIRED)  # only its headers are used
file(GLOB headers ${BACKTAPE_HIGHWAY_DIR}/hwy/base.h ${BACKTAPE_HIGHWAY_DIR}/hwy/highway.h)
foreach(header ${headers})
  file(STRINGS ${header} lines REGEX "^#define HWY_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(APPEND highway_version ${numbers})
endforeach()
list(JOIN highway_version . highway_version)
backtape_require(Highway 1.0.3 "${highway_version}")

backtape_glob(sources *.cpp ops/*.cpp linalg/*.cpp transforms/*.cpp compiler/*.cpp tools/*.cpp cpu/*.cpp)
list(FILTER sources EXCLUDE REGEX cpu/spectral.cpp)
backtape_library(autograd ${sources} $<TARGET_OBJECTS:backtape_spectral>)
target_link_libraries(backtape_autograd PUBLIC fmt::fmt PRIVATE Threads::Threads)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT BACKTAPE_SANITIZE)
  # Joined files build in half the time, but GCC inlines less in them. So the code of small ops stays apart.
  set_target_properties(backtape_autograd PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  function(backtape_join group)
    file(GLOB joined ${ARGN})
    set_source_files_properties(${joined} PROPERTIES UNITY_GROUP ${group})
  endfunction()
  backtape_join(compiler compiler/*.cpp)
  backtape_join(transforms transforms/*.cpp tools/*.cpp batching.cpp custom_op.cpp kinds.cpp print.cpp rule_audit.cpp shard.cpp)
  backtape_join(layers ops/attention.cpp ops/convolution.cpp ops/normalization.cpp ops/pooling.cpp ops/recurrence.cpp
                       ops/resampling.cpp ops/window.cpp)
  backtape_join(linalg linalg/*.cpp cpu/factorizations.cpp)
  backtape_join(composed ops/diagonals.cpp ops/einsum.cpp ops/functions.cpp ops/methods.cpp ops/products.cpp ops/repeating.cpp
                         ops/scans.cpp ops/scatter.cpp)
  backtape_join(ordering ops/gather.cpp ops/joining.cpp ops/random.cpp ops/ranking.cpp ops/vector_norms.cpp)
endif()

add_library(backtape_spectral OBJECT cpu/spectral.cpp)
target_compile_features(backtape_spectral PRIVATE cxx_std_20)
target_include_directories(backtape_spectral PRIVATE ${BACKTAPE_INCLUDE_DIRS})
# It is all Eigen's code, which would take minutes to compile with sanitizers or debugging information.
backtape_vectorize(backtape_spectral backtape_eigen_spectral -O2 -g0 -fno-sanitize=all)
set_target_properties(backtape_spectral PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)

# Compiles cpu/simd for one instruction set.
function(backtape_kernels isa)
  backtape_glob(sources cpu/simd/*.cpp)
  add_library(backtape_kernels_${isa} OBJECT ${sources})
  target_compile_features(backtape_kernels_${isa} PRIVATE cxx_std_20)
  target_include_directories(backtape_kernels_${isa} PRIVATE ${BACKTAPE_INCLUDE_DIRS})
  backtape_vectorize(backtape_kernels_${isa} backtape_eigen_${isa} ${ARGN})
  target_compile_definitions(backtape_kernels_${isa} PRIVATE BACKTAPE_ISA=${isa})
  # Only the formulas decide where a multiply and an add fuse, so every copy of a loop rounds alike.
  target_compile_options(backtape_kernels_${isa} PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math)
  # Some virtual machines do not predict indirect jumps, which would make the interpreters several times slower.
  target_compile_options(backtape_kernels_${isa} PRIVATE -fno-jump-tables)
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
  backtape_kernels(native ${BACKTAPE_NATIVE_FLAGS})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  backtape_kernels(avx512 -march=x86-64-v4)
  backtape_kernels(avx2 -march=x86-64-v3)
  backtape_kernels(baseline -mssse3)
else()
  backtape_kernels(baseline)
endif()
set_source_files_properties(cpu/table.cpp PROPERTIES COMPILE_DEFINITIONS "BACKTAPE_KERNEL_SETS=${kernel_sets}")
