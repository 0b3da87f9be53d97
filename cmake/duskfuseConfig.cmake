include(CMakeFindDependencyMacro)
find_dependency(onnxruntime)
find_dependency(OpenSSL COMPONENTS Crypto)
include("${CMAKE_CURRENT_LIST_DIR}/duskfuseTargets.cmake")
