cmake_minimum_required(VERSION 3.18)
project(duskfuse VERSION 0.1.0 LANGUAGES CXX)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

find_package(onnxruntime REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

add_library(duskfuse src/bundle.cpp src/fuser.cpp)
add_library(duskfuse::duskfuse ALIAS duskfuse)
set_target_properties(duskfuse PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(duskfuse PUBLIC cxx_std_17)
target_include_directories(duskfuse PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(duskfuse PRIVATE
  onnxruntime::onnxruntime OpenSSL::Crypto $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# The limits of the accuracy check are defined only in Python, and become macros here.
file(STRINGS ../runtime/core/constants.py accuracy_limits
  REGEX "^(MIN_PSNR_DB|MAX_BLOCK_ERROR) = ")
string(REPLACE " " "" accuracy_limits "${accuracy_limits}")
target_compile_definitions(duskfuse PRIVATE ${accuracy_limits})
# Distributions install ONNX Runtime's headers in different directories.
find_path(ONNXRUNTIME_HEADERS onnxruntime_cxx_api.h
  PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
target_include_directories(duskfuse SYSTEM PRIVATE ${ONNXRUNTIME_HEADERS})

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/duskfuse)
write_basic_package_version_file(duskfuseConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS duskfuse EXPORT duskfuseTargets)
install(EXPORT duskfuseTargets NAMESPACE duskfuse:: DESTINATION ${package_directory})
install(FILES duskfuseConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/duskfuseConfigVersion.cmake
  DESTINATION ${package_directory})
install(DIRECTORY include/ TYPE INCLUDE)
