attnd_library(attnd_vulkan
  ../gpu/descriptor_writer.cc ../gpu/page_store.cc ../gpu/staging_ring.cc ../gpu/transfer_queue.cc
  device_choice.cc kernel_config.cc page_codec.cc vulkan_backend.cc)
target_link_libraries(attnd_vulkan PUBLIC attnd_core)

include(${PROJECT_SOURCE_DIR}/cmake/Vulkan.cmake)
if(NOT TARGET attnd_vulkan_headers)
  target_sources(attnd_vulkan PRIVATE driver/absent.cc)
  return()
endif()

# Compiles a shader to SPIR-V, as a C initializer list that driver/logical_device.cc includes.
# Further arguments are passed to glslc.
function(attnd_add_shader name source)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.spv.inc)
  add_custom_command(OUTPUT ${output}
    COMMAND ${ATTND_GLSLC} --target-env=vulkan1.3 -O -Werror -mfmt=c -MD -MF ${output}.d ${ARGN}
      -I ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${source} -o ${output}
    DEPENDS shaders/${source}
    DEPFILE ${output}.d)
  target_sources(attnd_vulkan PRIVATE ${output})
  attnd_add_lint_input(${name}_shader ${output})
endfunction()

foreach(name append move_tokens pack_queries merge_splits)
  attnd_add_shader(${name} ${name}.comp)
endforeach()
attnd_add_shader(attention_scalar attention.comp)
attnd_add_shader(attention_matrix attention.comp -DUSE_COOPERATIVE_MATRICES)

target_sources(attnd_vulkan PRIVATE
  driver/allocator.cc driver/command_buffer.cc driver/instance.cc driver/logical_device.cc)
target_include_directories(attnd_vulkan PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(attnd_vulkan PRIVATE attnd_vulkan_headers ${CMAKE_DL_LIBS})
# The driver code refers to 16-bit float conversions that an older libgcc_s lacks. Taking them from
# the static libgcc lets the Python extension load with the system's libgcc_s.
target_link_libraries(attnd_vulkan PRIVATE gcc)
