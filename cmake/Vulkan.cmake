# Defines attnd_vulkan_headers and ATTND_GLSLC, if there is a Vulkan SDK of 1.4.304 or later. Nothing
# is linked, since the loader is found at run time.
set(ATTND_VULKAN_SDK "$ENV{VULKAN_SDK}" CACHE PATH "Where to look for a Vulkan SDK, before the system")
if(NOT ATTND_VULKAN)
  return()
endif()

find_program(ATTND_GLSLC glslc HINTS ${ATTND_VULKAN_SDK}/bin NO_CACHE)
find_path(vulkan_include vulkan/vulkan_raii.hpp HINTS ${ATTND_VULKAN_SDK}/include NO_CACHE)
find_file(allocator_header vk_mem_alloc.h HINTS ${ATTND_VULKAN_SDK}/include PATH_SUFFIXES vma NO_CACHE)
if(ATTND_GLSLC AND vulkan_include AND allocator_header)
  file(STRINGS ${vulkan_include}/vulkan/vulkan_core.h version REGEX "^#define VK_HEADER_VERSION [0-9]+")
  string(REGEX MATCH "[0-9]+" version "${version}")
endif()
if(NOT version GREATER_EQUAL 304)
  message(WARNING "Building without Vulkan: found no glslc, Vulkan-Hpp 1.4.304 and Vulkan Memory Allocator")
  return()
endif()

# A conda prefix has other headers too, which must not replace the system's.
set(links ${PROJECT_BINARY_DIR}/vulkan_include)
file(MAKE_DIRECTORY ${links})
foreach(path ${vulkan_include}/vulkan ${vulkan_include}/vk_video ${allocator_header})
  cmake_path(GET path FILENAME name)
  file(CREATE_LINK ${path} ${links}/${name} SYMBOLIC)
endforeach()
add_library(attnd_vulkan_headers INTERFACE)
target_include_directories(attnd_vulkan_headers SYSTEM INTERFACE $<BUILD_INTERFACE:${links}>)
target_compile_definitions(attnd_vulkan_headers INTERFACE
  VK_NO_PROTOTYPES VMA_STATIC_VULKAN_FUNCTIONS=0 VMA_DYNAMIC_VULKAN_FUNCTIONS=1)
