// The requests and replies of attnd/v1/attnd.proto that carry no tensors, as structs that need no
// Protobuf. That file documents each field.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/range.h"
#include "kernels/core/layer.h"

namespace attnd {

// The total size and duration of one kind of transfer.
struct Traffic {
  int64_t bytes = 0;
  std::chrono::nanoseconds time{0};

  void Add(int64_t added_bytes, std::chrono::nanoseconds added_time) {
    bytes += added_bytes;
    time += added_time;
  }
};

// The occupancy of device and host memory, and the transfers between them.
struct TierInfo {
  int64_t device_capacity = 0;
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  Traffic to_host;
  Traffic to_device;
  Traffic exported;
  Traffic imported;
};

struct PrefixCacheInfo {
  int64_t idle_bytes = 0;
  int64_t asked_tokens = 0;
  int64_t hit_tokens = 0;
  int64_t hit_bytes = 0;
  int64_t evicted_bytes = 0;
};

struct ServerInfo {
  std::string version;
  std::string backend;
  std::string device;
  std::string kernels;
  int64_t threads = 0;
  int64_t page_tokens = 0;
  std::chrono::milliseconds lease{0};
  int64_t cache_bytes = 0;
  int64_t free_bytes = 0;
  int64_t used_pages = 0;
  int64_t free_pages = 0;
  int64_t models = 0;
  int64_t sequences = 0;
  PrefixCacheInfo prefixes;
  TierInfo tiers;
  uint64_t instance_id = 0;
};

struct ModelSpec {
  std::string name;
  std::vector<Layer> layers;
  DataType kv_type = DataType::kBf16;
  std::string fingerprint;
  int64_t rewind = 64;
  std::optional<int64_t> layer_count;
};

struct ModelInfo {
  ModelSpec spec;
  int64_t free_tokens = 0;
  int64_t sequences = 0;
  int64_t free_context_tokens = 0;
  uint64_t id = 0;
  uint64_t instance_id = 0;
};

struct ModelCall {
  enum class Operation : uint8_t { kCreate, kGet, kDelete };

  Operation operation = Operation::kGet;
  std::vector<ModelSpec> models;   // Used by kCreate.
  std::vector<std::string> names;  // Used by kGet and kDelete.
};

// The token IDs that start a context, and a salt for all else that their K and V depend on.
struct Prefix {
  std::vector<uint32_t> ids;
  std::string salt;
};

// One layer's key transform; see attnd.v1.KeyCalibration.
struct KeyCalibration {
  std::vector<float> transform;
  std::vector<float> early_tokens;
};

// A sequence's metadata, which another server needs before it can import the K and V.
struct SequenceOutline {
  int64_t length = 0;
  std::vector<int64_t> first_tokens;
  std::vector<Range> spans;
  Prefix prefix;  // Set only in replies. OpenCall has its own `prefix`.
  std::vector<KeyCalibration> key_calibrations;
};

struct SequenceInfo {
  std::string handle;
  std::string model;
  uint64_t version = 0;
  std::vector<int64_t> lengths;
  int64_t min_truncate = 0;
  int64_t named_tokens = 0;
  std::optional<SequenceOutline> outline;
  uint64_t model_id = 0;
};

struct PrefixCall {
  enum class Operation : uint8_t { kMatch, kPin, kUnpin };

  Operation operation = Operation::kMatch;
  std::string model;
  Prefix prefix;
  std::string holder;  // The owner of the pin's lease, for kPin and kUnpin.
};

// Creates `count` empty sequences, or sequences that start with the cached part of `prefix`.
struct OpenCall {
  std::string model;
  int64_t count = 1;
  Prefix prefix;
  std::optional<SequenceOutline> outline;  // Set when K and V will be imported.
  std::string request_id;
};

// Creates one copy-on-write child for each handle.
struct ForkCall {
  std::vector<std::string> sequences;
  std::string request_id;
};

struct TruncateCall {
  struct Entry {
    std::string sequence;
    uint64_t version = 0;
    int64_t length = 0;            // The number of tokens to keep. It is ignored if `path` is set.
    std::optional<int64_t> layer;  // Unset means every layer.
    std::optional<std::vector<int64_t>> path;  // The speculation tree's nodes to keep.
  };

  std::vector<Entry> entries;
  std::string request_id;
};

// Allocates pages for tokens that later steps will append.
struct ReserveCall {
  struct Entry {
    std::string sequence;
    int64_t token_count = 0;
    int64_t context_position = 0;
  };

  std::vector<Entry> entries;
};

// Registers token IDs, so that the pages that hold them can enter the prefix cache.
struct ExtendCall {
  struct Entry {
    std::string sequence;
    uint64_t version = 0;
    int64_t position = 0;  // The position of ids[0].
    std::vector<uint32_t> ids;
    bool stop_caching = false;
  };

  std::vector<Entry> entries;
};

struct GetCall {
  std::vector<std::string> sequences;
};

// Like GetCall, but each result also has its `outline`.
struct GetOutlineCall {
  std::vector<std::string> sequences;
};

// Renews the leases of sequences and of pin holders.
struct RenewCall {
  std::vector<std::string> sequences;
};

struct ReleaseCall {
  std::vector<std::string> sequences;
};

using SequenceCall = std::variant<OpenCall, ForkCall, TruncateCall, ReserveCall, ExtendCall,
                                  GetCall, GetOutlineCall, RenewCall, ReleaseCall>;

// Returns the handles that `call` names, in order. An OpenCall names none.
std::vector<std::string> GetSequenceHandles(const SequenceCall& call);

// Exports or imports the serialized K and V of a range of one layer's tokens.
struct KvTransferCall {
  bool is_import = false;
  std::string model;
  std::string sequence;
  uint64_t version = 0;
  int64_t layer = 0;
  int64_t position = 0;
  int64_t token_count = 0;         // The number of tokens to export.
  std::string_view serialized_kv;  // The serialized KV to import.
};

}  // namespace attnd
