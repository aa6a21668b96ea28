# find_package(attnd) gives attnd::client and attnd::embedded.
include(CMakeFindDependencyMacro)
find_dependency(absl)
find_dependency(OpenSSL)
find_dependency(Protobuf)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/attndTargets.cmake)

# The library was compiled by GCC 16. With another compiler, link the runtime that came with it.
if(NOT (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 16))
  get_filename_component(attnd_runtime ${CMAKE_CURRENT_LIST_DIR}/../../attnd ABSOLUTE)
  set_property(TARGET attnd::client attnd::embedded APPEND PROPERTY
    INTERFACE_LINK_LIBRARIES ${attnd_runtime}/libstdc++.so.6 ${attnd_runtime}/libgcc_s.so.1
    -Wl,-rpath,${attnd_runtime})
  unset(attnd_runtime)
endif()
