# The oldest tools and libraries that build backtape. `./dev` shows the line that starts with "backtape needs".

function(backtape_require name least found)
  if(found VERSION_LESS least)
    message(FATAL_ERROR " backtape needs ${name} ${least} or newer, and found ${found}")
  endif()
endfunction()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  backtape_require(GCC 12 ${CMAKE_CXX_COMPILER_VERSION})
elseif(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  backtape_require(Clang 16 ${CMAKE_CXX_COMPILER_VERSION})
endif()

# backtape_find(PACKAGE LEAST [OPTION...]). Given a version, find_package would refuse the next major one too.
macro(backtape_find package least)
  find_package(${package} REQUIRED ${ARGN})
  if(DEFINED ${package}_VERSION)  # a parent project may have built it
    backtape_require(${package} ${least} ${${package}_VERSION})
  endif()
endmacro()
