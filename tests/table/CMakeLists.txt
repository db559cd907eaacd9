add_library(backtape_op_table STATIC cases.cpp rows.cpp)
target_include_directories(backtape_op_table PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(backtape_op_table PUBLIC backtape::backtape)

add_executable(list_cases list_cases.cpp)
target_link_libraries(list_cases PRIVATE backtape_op_table)
set_target_properties(list_cases PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
