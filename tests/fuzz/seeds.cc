#include "tests/fuzz/seeds.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "google/protobuf/text_format.h"
#include "tests/fuzz/check_invariant.h"
#include "tests/fuzz/corrupting_shm_client.h"
#include "tests/fuzz/messages.h"

namespace attnd::fuzz {
namespace {

// A method's name and its request in Protobuf text format. In the text, #1 and #2 stand for the
// handles of the first two sequences or block pools.
using TextCall = std::pair<const char*, std::string>;
using TextScript = std::vector<TextCall>;

// All sizes are distinct, so that the mutator can replace one of them in every call without
// affecting the others.
constexpr char kLayer[] = "q_heads: 4 kv_heads: 2 qk_dim: 8";
constexpr char kIds[] = "ids: [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5, 6, 7, 8, 9]";
constexpr char kRequestId[] = "request_id: 'sixteen or more bytes'";

TextCall FormatCreateModel(const std::string& layers,
                           const std::string& extra_fields = "kv_type: DATA_TYPE_BF16") {
  return {"CreateModels", absl::StrFormat("models { name: 'm' layers { %s %s } %s }", kLayer,
                                          layers, extra_fields)};
}

std::string FormatTensor(const char* name, const std::string& shape, const char* type = "BF16") {
  return absl::StrFormat(" %s { type: DATA_TYPE_%s shape: [%s] } ", name, type, shape);
}

std::string FormatQ(int token_count) {
  return FormatTensor("q", absl::StrCat(token_count, ", 4, 8"));
}

std::string FormatKv(int token_count) {
  const std::string shape = absl::StrCat(token_count, ", 2, 8");
  return FormatTensor("k", shape) + FormatTensor("v", shape);
}

std::string FormatEntry(int sequence_ordinal, int position, int token_count,
                        const std::string& extra_fields = "") {
  return absl::StrFormat("entries { sequence: #%d version: 1 position: %d tokens: %d %s } ",
                         sequence_ordinal, position, token_count, extra_fields);
}

TextCall FormatStep(const std::string& fields, int layer = 0) {
  return {"Stream", absl::StrFormat("prefill { model: 'm' layer: %d %s }", layer, fields)};
}

// Returns the pool field of a step on the first block pool.
std::string FormatPoolField(int plan_id, const std::string& fields = "") {
  return absl::StrFormat("pool { handle: #1 plan_id: %d %s } ", plan_id, fields);
}

TextCall FormatAttention(const std::string& fields) {
  return {"Stream", absl::StrCat("attention {", FormatTensor("q", "2, 3, 4, 8", "F32"),
                                 FormatTensor("k", "2, 19, 1, 8", "F16"),
                                 FormatTensor("v", "1, 19, 1, 6"), fields, "}")};
}

// Returns the seeds that exercise calls with tensors.
std::map<std::string, TextScript> BuildStepSeeds() {
  const TextCall open = {"Stream", "open { model: 'm' }"};
  std::map<std::string, TextScript> seeds = {
      {"ragged",
       {FormatCreateModel("softcap: 30 alibi_slopes: [1, 0.5, 0.25, 0.125] sinks: [0, 1, 2, 3]"),
        {"Stream", "open { model: 'm' count: 2 }"},
        FormatStep(FormatEntry(1, 0, 3, "total_tokens: 7") + FormatEntry(2, 0, 2) + FormatQ(5) +
                   FormatKv(5) + "return_lse: true out_type: DATA_TYPE_F16")}},
      // The shared prefix is long enough for cascade attention.
      {"forks",
       {FormatCreateModel(""),
        open,
        FormatStep(FormatEntry(1, 0, 70) + FormatKv(70)),
        {"Stream", "fork { sequences: #1 }"},
        FormatStep(FormatEntry(1, 70, 1) + FormatEntry(2, 70, 1) + FormatQ(2) + FormatKv(2))}},
      {"window",
       {FormatCreateModel("window: 5", "kv_type: DATA_TYPE_F32 rewind: 0"), open,
        FormatStep(FormatEntry(1, 0, 37) + FormatKv(37)),
        FormatStep(FormatEntry(1, 37, 1) + FormatQ(1) + FormatKv(1)),
        FormatStep(FormatEntry(1, 38, 1, "query_positions: 37") + FormatQ(1))}},
      {"spans",
       {FormatCreateModel("chunk: 6 sinks_per_step: true"), open,
        FormatStep(FormatEntry(1, 0, 7, "spans { begin: 1 end: 5 } key_offset: 9") + FormatQ(7) +
                   FormatKv(7) + "sinks: [0, 1, 2, 3]")}},
      {"tree",
       {FormatCreateModel("", "kv_type: DATA_TYPE_INT8"),
        open,
        FormatStep(FormatEntry(1, 0, 3, "parents: [-1, 0, 0]") + FormatQ(3) + FormatKv(3)),
        {"Stream", "truncate { entries { sequence: #1 version: 1 path { nodes: [0, 2] } } }"}}},
      {"latent",
       {FormatCreateModel("v_from_k: true v_dim: 5"), open,
        FormatStep(FormatEntry(1, 0, 3) + FormatTensor("q", "3, 4, 5") +
                   FormatTensor("q_rope", "3, 4, 3") + FormatTensor("k", "3, 2, 5") +
                   FormatTensor("k_rope", "3, 2, 3"))}},
      {"shared_cache",
       {FormatCreateModel(absl::StrCat("} layers { kv_from_layer: 0 ", kLayer)),
        open,
        FormatStep(FormatEntry(1, 0, 3) + FormatKv(3)),
        FormatStep(FormatEntry(1, 0, 3) + FormatQ(3), 1),
        {"Stream", "truncate { entries { sequence: #1 version: 1 length: 1 layer: 0 } }"}}},
      {"repeat",
       {FormatCreateModel(""), open,
        FormatStep(FormatEntry(1, 0, 3) + FormatQ(3) + FormatKv(3) + kRequestId),
        FormatStep(FormatEntry(1, 0, 3) + FormatQ(3) + FormatKv(3) + kRequestId)}},
      // The second row reads a block that the first writes, and the last plan shares five blocks.
      {"block_pool",
       {FormatCreateModel("", "kv_type: DATA_TYPE_INT8 layer_count: 2"),
        {"Stream", "max_block_count { model: 'm' groups { block_tokens: 16 } }"},
        {"Stream",
         "reserve_block_pool { layout { model: 'm' groups { block_tokens: 16 } } block_count: 9 }"},
        FormatStep(FormatPoolField(1,
                                   "plan { context_lengths: [18, 17] query_counts: [5, 1] "
                                   "block_ids: [3, 6, 3, 7] }") +
                   FormatQ(6) + FormatKv(6)),
        FormatStep(FormatPoolField(1, "first_token: 3") + FormatKv(3), 1),
        {"Stream", "copy_slots { pool: #1 source_slots: [61, 62] destination_slots: [15, 16] }"},
        FormatStep(FormatPoolField(2,
                                   "plan { context_lengths: [81, 83] query_counts: [1, 1] "
                                   "block_ids: [0, 1, 3, 5, 6, 7, 0, 1, 3, 5, 6, 8] }") +
                   FormatQ(2) + FormatKv(2)),
        {"Stream", "release { sequences: #1 }"}}},
      // The block moves from one group to the other, and the first ID is before the window.
      {"block_groups",
       {FormatCreateModel(absl::StrCat("} layers { window: 5 k_type: DATA_TYPE_INT4 ", kLayer)),
        {"Stream",
         "reserve_block_pool { layout { model: 'm' groups { layers: 0 block_tokens: 16 } "
         "groups { layers: 1 block_tokens: 32 } } block_count: 3 }"},
        FormatStep(FormatPoolField(1, "plan { context_lengths: 3 query_counts: 3 block_ids: 1 }") +
                   FormatQ(3) + FormatKv(3)),
        FormatStep(FormatPoolField(2,
                                   "plan { group: 1 context_lengths: 55 query_counts: 3 "
                                   "block_ids: [4294967295, 1] }") +
                       FormatQ(3) + FormatKv(3),
                   1)}},
      {"stateless", {FormatAttention("causal: true window_left: 7 return_lse: true")}},
      {"stateless_lengths", {FormatAttention("q_lengths: [3, 1] kv_lengths: [19, 5] softcap: 9")}},
      {"bool_mask", {FormatAttention(FormatTensor("mask", "1, 4, 3, 19", "BOOL"))}},
      {"float_mask",
       {FormatAttention(FormatTensor("mask", "2, 1, 1, 19", "F32") + "window_right: 1")}}};
  for (const char* type : {"F16", "FP8", "INT4"}) {
    seeds[absl::StrCat("cache_", type)] = {
        FormatCreateModel("", absl::StrCat("kv_type: DATA_TYPE_", type)), open,
        FormatStep(FormatEntry(1, 0, 3) + FormatQ(3) + FormatKv(3))};
  }
  return seeds;
}

// Returns a key calibration for kLayer, with zero offsets and directions, scales of 0.5, and two
// early tokens.
std::string FormatKeyCalibration() {
  std::string head;
  for (int index = 0; index < 3 * 16; ++index)
    head += index < 2 * 16 ? R"(\0\0\0\0)" : R"(\0\0\0?)";
  return absl::StrFormat("key_calibrations { transform: '%s%s' early_tokens: '%s' }", head, head,
                         std::string(sizeof(float[2][2][3 * 8]), '0'));
}

std::map<std::string, TextScript> BuildUnarySeeds() {
  const TextCall create = FormatCreateModel("", "kv_type: DATA_TYPE_BF16 fingerprint: 'weights'");
  const TextCall open = {"OpenSequences", absl::StrCat("model: 'm' ", kRequestId)};
  const std::string prefix = absl::StrCat("model: 'm' prefix { salt: 's' ", kIds, " }");
  const TextCall append = {"Prefill",
                           "model: 'm' layer: 0 " + FormatEntry(1, 0, 18) + FormatKv(18)};
  return {
      {"models",
       {FormatCreateModel("", "kv_type: DATA_TYPE_F16 layer_count: 3"),
        {"GetModels", "names: 'm'"},
        {"GetInfo", ""},
        {"DeleteModels", "names: 'm'"}}},
      {"sequences",
       {create,
        open,
        {"ReserveTokens", "entries { sequence: #1 tokens: 20 }"},
        {"ForkSequences", absl::StrCat("sequences: #1 ", kRequestId)},
        {"RenewSequences", "sequences: #1"},
        {"GetSequences", "sequences: #2"},
        {"ReleaseSequences", "sequences: #1"}}},
      {"listing",
       {create,
        open,
        {"ListSequences", "model: 'm'"},
        {"RemoveSequences", absl::StrFormat("ids: '%s'", GetSequenceHandle(1).substr(0, 16))}}},
      {"unary_block_pool",
       {create,
        {"GetMaxBlockCount", "model: 'm' groups { block_tokens: 32 }"},
        {"ReserveBlockPool",
         absl::StrCat("layout { model: 'm' groups { block_tokens: 32 } } block_count: 70 ",
                      kRequestId)},
        {"Decode", "model: 'm' layer: 0 " +
                       FormatPoolField(1,
                                       "plan { context_lengths: 37 query_counts: 1 "
                                       "block_ids: [69, 5] }") +
                       FormatQ(1) + FormatKv(1)},
        {"CopySlots", "pool: #1 source_slots: 164 destination_slots: 7"},
        {"RenewSequences", "sequences: #1"},
        {"ListSequences", ""}}},
      {"prefixes",
       {create,
        {"OpenSequences", prefix},
        append,
        {"PinPrefix", prefix},
        {"OpenSequences", prefix},
        {"MatchPrefix", prefix},
        {"UnpinPrefix", prefix}}},
      {"extend",
       {create,
        open,
        append,
        {"ExtendTokens", absl::StrCat("entries { sequence: #1 version: 1 ", kIds, " }")},
        {"TruncateSequences", "entries { sequence: #1 version: 1 length: 11 }"}}},
      {"move",
       {FormatCreateModel("window: 9", "kv_type: DATA_TYPE_INT4 fingerprint: 'weights' rewind: 0"),
        open,
        append,
        {"OutlineSequence", "sequences: #1"},
        {"ExportTokens", "model: 'm' sequence: #1 version: 1 position: 3 tokens: 14"},
        {"OpenSequences",
         prefix + " outline { length: 19 first_tokens: 5 spans { begin: 6 end: 7 } }"},
        // A serialized token has two K heads and two V heads, of 12 bytes each.
        {"ImportTokens", absl::StrCat("model: 'm' sequence: #2 version: 1 records: '",
                                      std::string(19UL * 48, '0'), "'")},
        {"Decode", "model: 'm' layer: 0 " + FormatEntry(2, 19, 1) + FormatQ(1) + FormatKv(1)}}},
      {"key_calibration",
       {FormatCreateModel("", "kv_type: DATA_TYPE_INT8"),
        {"OpenSequences",
         "model: 'm' outline { length: 2 first_tokens: [0, 0] " + FormatKeyCalibration() + "}"},
        {"ImportTokens", absl::StrCat("model: 'm' sequence: #1 version: 1 records: '",
                                      std::string(2UL * 80, '0'), "'")},
        {"Decode", "model: 'm' layer: 0 " + FormatEntry(1, 2, 1) + FormatQ(1) + FormatKv(1)},
        {"OutlineSequence", "sequences: #1"}}},
      // The two sequences do not fit on the device together, which forces offloading.
      {"tiers",
       {create,
        open,
        append,
        {"ForkSequences", "sequences: #1"},
        {"ReserveTokens",
         "entries { sequence: #1 tokens: 1100 } entries { sequence: #2 tokens: 1900 }"},
        {"Decode", "model: 'm' layer: 0 " + FormatEntry(1, 18, 1) + FormatQ(1) + FormatKv(1)},
        {"Decode", "model: 'm' layer: 0 " + FormatEntry(2, 18, 1) + FormatQ(1) + FormatKv(1)},
        {"Decode", "model: 'm' layer: 0 " + FormatEntry(1, 19, 1) + FormatQ(1) + FormatKv(1)}}},
      {"decode",
       {create,
        open,
        {"Decode", "model: 'm' layer: 0 " + FormatEntry(1, 0, 1) + FormatQ(1) + FormatKv(1)}}}};
}

// Moves the request's tensors into the shared region. The inputs end at its last byte and the
// output starts at its first, so that the smallest mutation goes out of bounds.
void MoveTensorsToRegion(v1::StreamRequest& request) {
  int64_t offset = GuardedRegion::kBytes;
  for (v1::Tensor* tensor : CollectTensors(request)) {
    const auto shape = tensor->shape().rbegin();
    v1::Place& location = *tensor->mutable_place();
    offset = (offset - std::ssize(tensor->data())) / 4 * 4;
    location.set_offset(offset);
    location.set_head_stride(shape[0]);
    location.set_token_stride(shape[0] * shape[1]);
    if (tensor->shape_size() == 4) location.set_row_stride(shape[0] * shape[1] * shape[2]);
    tensor->clear_data();
  }
  if (!request.has_attention() && !request.prefill().has_q()) return;
  request.mutable_out_place()->set_head_stride(8);
  request.mutable_out_place()->set_token_stride(32);
  if (request.prefill().return_lse() || request.attention().return_lse())
    request.mutable_lse_place()->set_offset(GuardedRegion::kSpecialValuesOffset / 2);
}

ScriptCall ParseTextCall(const TextCall& text_call, Transport transport) {
  const auto* const method = GetServiceDescriptor().FindMethodByName(text_call.first);
  CheckInvariant(method != nullptr, "a seed's method exists", text_call.first);
  const std::string text =
      absl::StrReplaceAll(text_call.second, {{"#1", absl::StrCat("'", GetSequenceHandle(1), "'")},
                                             {"#2", absl::StrCat("'", GetSequenceHandle(2), "'")}});
  const auto request = CreateMessage(method->input_type());
  CheckInvariant(google::protobuf::TextFormat::ParseFromString(text, request.get()),
                 "a seed parses", text);
  FillTensors(*request);
  if (transport == Transport::kShm && method->client_streaming())
    MoveTensorsToRegion(dynamic_cast<v1::StreamRequest&>(*request));
  return {method, request->SerializeAsString()};
}

}  // namespace

std::map<std::string, Script> BuildSeeds(Transport transport) {
  std::map<std::string, TextScript> text_scripts = BuildStepSeeds();
  if (transport == Transport::kGrpc) text_scripts.merge(BuildUnarySeeds());
  std::map<std::string, Script> seeds;
  for (const auto& [name, text_script] : text_scripts) {
    for (const TextCall& text_call : text_script)
      seeds[name].push_back(ParseTextCall(text_call, transport));
  }
  if (transport == Transport::kShm) {
    // The XOR mask is all zeros, so it corrupts nothing until the mutator changes it.
    seeds["header_corruption"] = {
        {nullptr, std::string(40, 0)}, seeds["stateless"][0], seeds["stateless"][0]};
  }
  return seeds;
}

}  // namespace attnd::fuzz
