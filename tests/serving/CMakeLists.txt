cmake_minimum_required(VERSION 3.19)
project(server CXX)

add_compile_options(-O1 -Wall -Wextra -Wshadow -Werror)
add_subdirectory(../../examples/cpp example)
find_package(paddle_ext CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_executable(server server.cc)
target_compile_features(server PRIVATE cxx_std_17)
target_link_libraries(server PRIVATE paddle_ext::ops paddle_inference Threads::Threads)
