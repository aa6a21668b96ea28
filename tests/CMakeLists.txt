find_package(GTest REQUIRED)
find_package(hwy REQUIRED)

# Test code takes far longer to optimise than to run. The code under test keeps its own flags.
set(ATTND_OPTIMIZATION $<$<CONFIG:Release>:-Og>)
# Every target here needs its definitions, to match the precompiled header.
link_libraries(GTest::gmock)
attnd_precompile_headers(attnd_test_headers <gmock/gmock.h>)

attnd_library(attnd_test_support support/backends.cc support/differential_tester.cc
  support/pool_tester.cc)
target_link_libraries(attnd_test_support
  PUBLIC attnd_client_core attnd_engine attnd_backends GTest::gmock_main)

set(timeout 3000)
if(ATTND_SANITIZER)
  set(timeout 30000)
endif()

# attnd_add_shards(PROGRAM [ARGUMENT...]) registers a program's tests with CTest as two shards.
function(attnd_add_shards name)
  foreach(shard 0 1)
    add_test(NAME ${name}_${shard} COMMAND ${name} ${ARGN})
    set_tests_properties(${name}_${shard} PROPERTIES
      TIMEOUT ${timeout} ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard}")
  endforeach()
endfunction()

# attnd_test(NAME SOURCE...)
function(attnd_test name)
  attnd_program(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE attnd_test_support)
  attnd_add_shards(${name})
endfunction()

attnd_test(conformance_test
  conformance/block_pool_test.cc
  conformance/features_test.cc conformance/harness.cc conformance/key_transform_test.cc
  conformance/known_answers_test.cc conformance/overflow_test.cc
  conformance/random_shapes_test.cc conformance/kv_serialization_test.cc
  conformance/cascade_test.cc conformance/state_test.cc
  conformance/stateless_test.cc conformance/stored_values.cc)

if(CMAKE_CROSSCOMPILING)
  # The part of the suite that is quick under an emulator. It needs no engine or client.
  attnd_program(known_answers_test
    conformance/harness.cc conformance/known_answers_test.cc support/backends.cc)
  target_link_libraries(known_answers_test PRIVATE attnd_backends GTest::gmock_main)
  # The batch of 70,000 entries takes four times as long as the rest, so only `--long` emulates it.
  attnd_add_shards(known_answers_test --gtest_filter=Each/*/cpu_*-*BatchOf70000*)
endif()

get_property(instruction_sets GLOBAL PROPERTY ATTND_INSTRUCTION_SETS)
list(REMOVE_ITEM instruction_sets portable neon)
foreach(name IN LISTS instruction_sets)
  add_test(NAME ${name}_exports_test
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/kernels/exports_test.sh ${CMAKE_NM} ${name}
      $<TARGET_OBJECTS:attnd_cpu_${name}>
    COMMAND_EXPAND_LISTS)
endforeach()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # The model of AMX takes 45 s to compile, and runs only on a processor with AVX512-BF16.
  file(STRINGS /proc/cpuinfo has_bf16 REGEX "avx512_bf16" LIMIT_COUNT 1)
  if(NOT has_bf16 AND CMAKE_BUILD_TYPE STREQUAL "Release")
    list(APPEND ATTND_OMIT_KERNELS amx_model)
  endif()
  attnd_instruction_set(attnd_test_support amx_model ${ATTND_AVX512_BF16}
    "-DATTND_AMX_INSTRUCTIONS=\"tests/support/amx_model.h\"" -O1)
endif()

attnd_test(kernels_test
  kernels/convert_test.cc kernels/planner_test.cc kernels/quantize_test.cc kernels/cascade_test.cc
  kernels/vulkan_test.cc)
attnd_test(server_test
  server/engine/block_pool_test.cc
  server/engine/cache_test.cc server/engine/compaction_test.cc server/engine/engine_test.cc server/engine/lease_test.cc
  server/engine/prefix_test.cc server/engine/scheduler_test.cc server/engine/offload_test.cc server/engine/variants_test.cc)
attnd_test(client_test client/block_pool_test.cc client/client_test.cc client/cluster_test.cc
  client/copy_test.cc client/embedded_test.cc client/recovery_test.cc)
target_link_libraries(client_test PRIVATE attnd_embedded)

if(NOT ATTND_GRPC)
  return()
endif()

# shm_test never calls the parts of these libraries that use gRPC, so ThreadSanitizer can run it.
attnd_test(shm_test server/transport/shm_test.cc server/transport/limits_test.cc)
find_package(spdlog REQUIRED)
target_link_libraries(shm_test
  PRIVATE attnd::client attnd_transport attnd_codec attnd_command_line attnd_engine_factory
    spdlog::spdlog)
attnd_test(grpc_test server/transport/health_test.cc)
target_link_libraries(grpc_test
  PRIVATE attnd::client attnd_transport attnd_codec attnd_grpc attnd_health_messages attnd_reflection_messages)

attnd_program(attnd_example ${PROJECT_SOURCE_DIR}/examples/decode.cc)
target_link_libraries(attnd_example PRIVATE attnd::client)

add_subdirectory(fuzz)
