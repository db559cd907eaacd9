backtape_glob(sources *.cpp)
backtape_library(onnx ${sources})
set_target_properties(backtape_onnx PROPERTIES UNITY_BUILD ON)
target_link_libraries(backtape_onnx PUBLIC backtape::nn PRIVATE ${BACKTAPE_ONNX_LIBRARY})
target_compile_options(backtape_onnx PRIVATE -O0)  # its time goes to the model's ops, and to copying the weights
target_compile_definitions(backtape_onnx PRIVATE BACKTAPE_VERSION="${PROJECT_VERSION}")
