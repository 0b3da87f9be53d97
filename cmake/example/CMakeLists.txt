cmake_minimum_required(VERSION 3.18)
project(fuse_raw LANGUAGES CXX)

find_package(duskfuse REQUIRED)
add_executable(fuse_raw main.cpp)
target_link_libraries(fuse_raw PRIVATE duskfuse::duskfuse)
