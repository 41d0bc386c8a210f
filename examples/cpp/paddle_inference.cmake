# Defines the target `paddle_inference`, from the package at PADDLE_INFERENCE or else from Python's wheel.
add_library(paddle_inference INTERFACE)

if(PADDLE_INFERENCE)
  file(GLOB folders "${PADDLE_INFERENCE}/paddle/lib" "${PADDLE_INFERENCE}/third_party/install/*/lib")
  file(GLOB libraries "${PADDLE_INFERENCE}/paddle/lib/*.so")
  target_include_directories(paddle_inference INTERFACE "${PADDLE_INFERENCE}/paddle/include")
else()
  # The wheel's library refers to libpython, though the predictor never starts an interpreter.
  find_package(Python3 REQUIRED COMPONENTS Interpreter Development.Embed)
  execute_process(
    COMMAND "${Python3_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(*find_spec('paddle').submodule_search_locations, end='')"
    OUTPUT_VARIABLE wheel COMMAND_ERROR_IS_FATAL ANY)
  set(folders "${wheel}/base" "${wheel}/libs")
  set(libraries -l:libpaddle.so Python3::Python)
  target_include_directories(paddle_inference INTERFACE "${CMAKE_CURRENT_LIST_DIR}/wheel")
endif()

target_link_directories(paddle_inference INTERFACE ${folders})
# The older kind of run path also serves the libraries that Paddle's own depend on.
target_link_options(paddle_inference INTERFACE "LINKER:--disable-new-dtags,--no-as-needed")
target_link_libraries(paddle_inference INTERFACE ${libraries})
