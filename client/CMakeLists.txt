# The client library without Client::Connect and Client::ConnectAll, so it needs no gRPC.
attnd_library(attnd_client_core
  cpp/block_pool.cc cpp/cancellation.cc cpp/client.cc cpp/client_block_pool.cc
  cpp/client_sequence.cc cpp/copy_sequence.cc
  cpp/lease_renewer.cc cpp/model.cc cpp/sequence.cc cpp/session.cc
  cpp/steps/failed_append.cc cpp/steps/request_chunks.cc cpp/steps/send_step.cc
  cpp/steps/step_future.cc
  cpp/cluster/cluster.cc cpp/cluster/merged_output.cc cpp/cluster/sequence_registry.cc
  cpp/cluster/server_health.cc cpp/cluster/server_set.cc cpp/cluster/sharded_sequence.cc
  cpp/cluster/sharded_step.cc cpp/cluster/step_router.cc)
target_include_directories(attnd_client_core PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/cpp/include>)
target_link_libraries(attnd_client_core PUBLIC attnd_contract PRIVATE Threads::Threads)

if(NOT ATTND_GRPC)
  return()
endif()

attnd_library(attnd_client
  cpp/transport/connection.cc cpp/transport/endpoint.cc cpp/transport/grpc_stream.cc
  cpp/transport/shm_channel.cc cpp/transport/shm_region.cc
  cpp/cluster/connect_all.cc cpp/cluster/dns.cc)
target_link_libraries(attnd_client PUBLIC attnd_client_core PRIVATE attnd_codec attnd_grpc)
add_library(attnd::client ALIAS attnd_client)

if(ATTND_SERVER)
  find_package(nlohmann_json REQUIRED)
  attnd_library(attnd_commands cli/commands/verify.cc cli/bench/workload.cc
    cli/bench/workload_runner.cc cli/bench/workload_tensors.cc)
  target_link_libraries(attnd_commands PUBLIC attnd::client attnd_reference)
  attnd_program(attnctl cli/bench/bench.cc cli/commands/inspect.cc cli/json.cc cli/bench/load.cc cli/main.cc cli/commands/top.cc)
  target_link_libraries(attnctl
    PRIVATE attnd_commands attnd_codec attnd_command_line attnd_health_messages attnd_vulkan
      nlohmann_json::nlohmann_json)
endif()

if(ATTND_PYTHON)
  add_subdirectory(python)
endif()
