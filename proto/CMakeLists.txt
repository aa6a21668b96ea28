# The API as structs that need no Protobuf, and its validation.
attnd_library(attnd_contract api/attention_validation.cc api/block_plan.cc api/entry_error.cc
  api/model_comparison.cc api/requests.cc api/step_validation.cc)
target_link_libraries(attnd_contract PUBLIC attnd_core absl::cord absl::flat_hash_map)

if(NOT ATTND_GRPC)
  return()
endif()

attnd_generate_proto(attnd_messages ${CMAKE_CURRENT_SOURCE_DIR} attnd/v1/attnd)
attnd_generate_proto(attnd_health_messages ${CMAKE_CURRENT_SOURCE_DIR} grpc/health/v1/health)
attnd_generate_proto(attnd_reflection_messages ${CMAKE_CURRENT_SOURCE_DIR} grpc/reflection/v1/reflection)
attnd_library(attnd_codec
  codec/attention_codec.cc codec/block_pool_codec.cc codec/codec.cc codec/model_file.cc
  codec/sequence_codec.cc codec/zero_copy_field.cc codec/step_codec.cc codec/tensor_codec.cc codec/request_parser.cc)
target_link_libraries(attnd_codec PUBLIC attnd_contract attnd_messages attnd_net)
