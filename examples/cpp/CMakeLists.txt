# cmake -S examples/cpp -B BUILD -Dpaddle_ext_DIR=FOLDER [-DPADDLE_INFERENCE=ROOT]
cmake_minimum_required(VERSION 3.19)
project(detect_cars CXX)

find_package(paddle_ext CONFIG REQUIRED)
include(paddle_inference.cmake)

add_executable(detect_cars detect_cars.cc)
target_compile_features(detect_cars PRIVATE cxx_std_17)
target_link_libraries(detect_cars PRIVATE paddle_ext::ops paddle_inference)
