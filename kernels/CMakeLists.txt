attnd_library(attnd_core
  core/backend.cc core/batch.cc core/data_type.cc core/key_mask.cc core/kv_serialization.cc
  core/layer.cc core/page_serialization.cc core/tensor.cc
  numerics/key_calibration.cc
  plan/batch_splitter.cc plan/cascade.cc plan/cost_model.cc plan/plan_cache.cc plan/planner.cc)
target_link_libraries(attnd_core PUBLIC attnd_common)
target_compile_options(attnd_core PRIVATE $<$<CONFIG:Release>:-O3>)

if(NOT ATTND_SERVER AND NOT ATTND_EMBEDDED)
  return()
endif()

find_package(hwy REQUIRED)

attnd_library(attnd_reference reference/attention.cc reference/reference_backend.cc reference/stored_kv.cc)
target_link_libraries(attnd_reference PUBLIC attnd_core)
target_compile_options(attnd_reference PRIVATE $<$<CONFIG:Release>:-O3>)

add_subdirectory(vulkan)

attnd_library(attnd_backends
  backend_factory.cc self_test.cc cpu/batch_run.cc cpu/cpu_backend.cc cpu/instruction_sets.cc
  cpu/worker_pool.cc)
target_link_libraries(attnd_backends PUBLIC attnd_reference attnd_vulkan Threads::Threads)
target_compile_options(attnd_backends PRIVATE $<$<CONFIG:Release>:-O3>)

# Compiles cpu/isa/ for the instruction set `name` and adds the objects to `library`. Further
# arguments are compiler flags. Highway selects a target only if -march enables all of its features.
function(attnd_instruction_set library name)
  set(target attnd_cpu_${name})
  set(directory ${PROJECT_SOURCE_DIR}/kernels/cpu/isa)
  add_library(${target} OBJECT)
  attnd_target_defaults(${target})
  target_link_libraries(${target} PRIVATE hwy::hwy)
  target_compile_definitions(${target} PRIVATE ATTND_ISA=${name} HWY_COMPILE_ONLY_STATIC)
  if(name IN_LIST ATTND_OMIT_KERNELS)
    target_sources(${target} PRIVATE ${directory}/omitted_kernel.cc)
    attnd_use_precompiled_headers(${target})
  else()
    target_sources(${target} PRIVATE
      ${directory}/kernel.cc ${directory}/storage.cc ${directory}/values.cc)
    target_compile_options(${target} PRIVATE ${ATTND_KERNEL_FLAGS} ${ARGN})
    # Code generation takes most of the time, so the files are compiled in parallel.
    set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  endif()
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:${target}>)
  set_property(GLOBAL APPEND PROPERTY ATTND_INSTRUCTION_SETS ${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(avx512 -march=skylake-avx512 -mprefer-vector-width=512)
  set(ATTND_AVX512_BF16 ${avx512} -mavx512bf16 -mavx512vnni CACHE INTERNAL "")
  attnd_instruction_set(attnd_backends portable)
  attnd_instruction_set(attnd_backends avx2 -march=haswell -maes)
  attnd_instruction_set(attnd_backends avx512 ${avx512})
  attnd_instruction_set(attnd_backends avx512_bf16 ${ATTND_AVX512_BF16})
  attnd_instruction_set(attnd_backends amx ${ATTND_AVX512_BF16}
    "-DATTND_AMX_INSTRUCTIONS=\"kernels/cpu/isa/gemm/amx_instructions.h\"")
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # Highway's NEON target requires +crypto, although the kernels use no crypto instruction.
  attnd_instruction_set(attnd_backends neon -march=armv8-a+crypto)
  attnd_instruction_set(attnd_backends neon_bf16 -march=armv8.2-a+crypto+bf16)
else()
  attnd_instruction_set(attnd_backends portable)
endif()
