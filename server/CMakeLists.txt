find_package(OpenSSL REQUIRED)

attnd_library(attnd_engine
  cache/block_hashes.cc
  cache/capacity.cc
  cache/compacting_allocator.cc
  cache/page_pool.cc
  cache/paged_sequence.cc
  cache/prefix_cache.cc
  offload/copy_worker.cc
  offload/offload_manager.cc
  offload/ordered_copies.cc
  offload/residency.cc
  scheduler/admission.cc
  scheduler/batch_policy.cc
  scheduler/scheduler.cc
  engine/engine.cc
  engine/input_checks.cc
  engine/listing.cc
  engine/jobs/attention_job.cc
  engine/jobs/batched_job.cc
  engine/jobs/copy_slots_job.cc
  engine/jobs/key_ranges.cc
  engine/jobs/kv_transfer_job.cc
  engine/jobs/pool_step_job.cc
  engine/jobs/sequence_call_job.cc
  engine/jobs/step_job.cc
  engine/pools/block_pool.cc
  engine/pools/block_pool_table.cc
  engine/pools/pool_key_calibrator.cc
  engine/pools/pool_layout.cc
  engine/pools/pool_plan.cc
  engine/state/key_calibrator.cc
  engine/state/model_table.cc
  engine/state/page_allocation.cc
  engine/state/pin_table.cc
  engine/state/prefixes.cc
  engine/state/sequence_metadata.cc
  engine/state/sequence_table.cc
  engine/state/truncate.cc)
target_link_libraries(attnd_engine
  PUBLIC attnd_contract absl::flat_hash_map absl::flat_hash_set Threads::Threads PRIVATE OpenSSL::Crypto)

attnd_library(attnd_engine_factory engine_factory.cc memory_plan.cc)
target_link_libraries(attnd_engine_factory PUBLIC attnd_engine attnd_backends)

if(NOT ATTND_GRPC OR NOT ATTND_SERVER)
  return()
endif()

find_package(nlohmann_json REQUIRED)
find_package(prometheus-cpp REQUIRED)
find_package(spdlog REQUIRED)

attnd_library(attnd_transport
  metrics/engine_gauges.cc
  metrics/metrics.cc
  transport/acceptor.cc
  transport/auth/auth_tokens.cc
  transport/grpc/call_server.cc
  transport/grpc/call_slots.cc
  transport/grpc/completion_queue_threads.cc
  transport/grpc/grpc_server.cc
  transport/grpc/grpc_service.cc
  transport/grpc/listener.cc
  transport/grpc/reflection.cc
  transport/handlers.cc
  transport/listen_socket.cc
  transport/process_limits.cc
  transport/request_memory.cc
  transport/shm/shm_server.cc
  transport/shutdown.cc
  transport/stream_session.cc)
target_link_libraries(attnd_transport
  PUBLIC attnd_engine
  PRIVATE attnd_codec attnd_command_line attnd_grpc attnd_health_messages
    attnd_reflection_messages prometheus-cpp::pull spdlog::spdlog)

attnd_program(attnd logging.cc main.cc tenant_setup.cc)
target_link_libraries(attnd PRIVATE
  attnd_transport attnd_engine_factory attnd_codec attnd_backends attnd_command_line attnd_grpc
  nlohmann_json::nlohmann_json spdlog::spdlog)
