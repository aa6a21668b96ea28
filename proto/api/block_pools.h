// The block pool messages of attnd/v1/attnd.proto, as structs that need no Protobuf. That file
// documents each field.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace attnd {

// Layers that share a block table.
struct BlockGroup {
  std::vector<int64_t> layers;  // In a layout's only group, empty means all layers.
  int64_t block_tokens = 0;
};

struct BlockPoolLayout {
  std::string model;
  std::vector<BlockGroup> groups;
};

struct GetMaxBlockCountCall {
  BlockPoolLayout layout;
};

struct ReserveBlockPoolCall {
  BlockPoolLayout layout;
  int64_t block_count = 0;
  std::string request_id;
};

struct CopySlotsCall {
  std::string pool;
  int64_t group = 0;
  std::vector<int64_t> source_slots;
  std::vector<int64_t> destination_slots;
};

// RenewCall and ReleaseCall also accept a block pool's handle.
using BlockPoolCall = std::variant<GetMaxBlockCountCall, ReserveBlockPoolCall, CopySlotsCall>;

struct BlockPoolInfo {
  std::string handle;
  int64_t block_count = 0;
  int64_t block_bytes = 0;
};

// The rows of one forward pass, for one group.
struct BlockPlan {
  int64_t group = 0;
  std::vector<int32_t> context_lengths;
  std::vector<int32_t> query_counts;
  // The rows' block tables, concatenated. Each has ceil(context length / block_tokens) IDs.
  std::vector<int32_t> block_ids;
};

// The block pool and the rows that a step runs on.
struct PoolStep {
  std::string handle;
  uint64_t plan_id = 0;
  std::shared_ptr<const BlockPlan> plan;  // Null if the server already holds `plan_id`.
  std::optional<int64_t> first_token;     // Set if the tensors hold only some of the plan's tokens.
};

}  // namespace attnd
