// The server's state for one sequence.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/random_id.h"
#include "proto/api/entry_error.h"
#include "server/cache/paged_sequence.h"
#include "server/engine/state/key_calibrator.h"
#include "server/engine/state/lease_clock.h"
#include "server/engine/state/model_table.h"
#include "server/offload/offload_manager.h"

namespace attnd {

// The draft tokens of speculative decoding at the end of a sequence. Node n is stored in cache slot
// begin + n. The tree is pending until the client keeps one path or truncates it.
struct SpeculationTree {
  int64_t begin = 0;
  std::vector<int64_t> parents;  // Each node's parent index, or −1 for a root.

  int64_t end() const { return begin + std::ssize(parents); }
  // Returns the end of the leading nodes that form a linear chain, as ordinary tokens do.
  int64_t FindChainEnd() const {
    int64_t node = 0;
    while (node < std::ssize(parents) && parents[node] == node - 1) ++node;
    return begin + node;
  }
  // Returns the message for an operation that is not allowed while the tree is pending.
  std::string FormatPendingMessage() const {
    return absl::StrFormat(
        "the sequence ends in a tree of %d nodes after %d tokens; send the same tree to each "
        "layer, then keep one path or truncate to at most %d tokens",
        parents.size(), begin, FindChainEnd());
  }
  bool operator==(const SpeculationTree&) const = default;
};

// Only the scheduler's executor may use a SequenceState.
struct SequenceState {
  // Identifies a completed append, so that a retry of its step does not append the tokens again.
  struct AppendRecord {
    size_t request_id_hash;
    int64_t layer;
    int64_t position;
    int64_t token_count;

    bool operator==(const AppendRecord&) const = default;
  };

  // Creates a sequence that starts with the pages of `hit`, which may be empty.
  SequenceState(std::shared_ptr<ModelState> sequence_model, OffloadManager& offload,
                const PrefixCache::Hit& hit, BlockHashChain prefix_chain, std::string prefix_salt)
      : model(std::move(sequence_model)),
        cache(offload.pool(), model->layout, hit.token_count, hit.tables),
        device_table(offload, cache.tables(), model->layout),
        hash_chain(std::move(prefix_chain)),
        calibrator(hit.key_transforms),
        salt(std::move(prefix_salt)) {}
  // Forks `source`, which must pass CheckBetweenPasses.
  SequenceState(SequenceState* source, OffloadManager& offload)
      : model(source->model),
        cache(&source->cache),
        device_table(offload, cache.tables(), model->layout),
        hash_chain(source->hash_chain),
        calibrator(source->calibrator),
        salt(source->salt),
        unreported_prefix_usage(source->unreported_prefix_usage) {}

  // Adds an error about `operation` if a tree is pending or a forward pass is incomplete.
  void CheckBetweenPasses(const char* operation, int64_t entry_index,
                          EntryErrorList& errors) const {
    if (tree) {
      errors.Add({entry_index, Reason::kTreePending}, tree->FormatPendingMessage());
    } else if (cache.is_mid_pass()) {
      errors.Add(
          {entry_index, Reason::kMidPass},
          absl::StrFormat("cannot %s in the middle of a forward pass: a layer has %d of %d tokens",
                          operation, cache.GetMinLength(), cache.pass_end()));
    }
  }

  // Adds newly completed pages to the prefix cache, if the model has one. Nothing is published
  // while a tree is pending, because its nodes may still be moved or dropped.
  void PublishPages() {
    if (!model->spec.fingerprint.empty() && !tree)
      model->prefix_cache->PublishPages(cache, calibrator.transforms(), hash_chain);
  }

  // The first 64 of the handle's 128 bits, which identify the sequence but do not give access.
  absl::string_view id() const { return absl::string_view(handle).substr(0, kRandomIdLength / 2); }

  const std::shared_ptr<ModelState> model;
  PagedSequence cache;
  DeviceBlockTable device_table;
  BlockHashChain hash_chain;
  KeyCalibrator calibrator;
  const std::string salt;
  // The prefix cache lookup that the first step will report. Forks share it, so it counts once.
  std::shared_ptr<PrefixUsage> unreported_prefix_usage;
  std::string handle;
  // Identifies the open or fork that created the sequence. It is empty if that had no request ID.
  std::string idempotency_key;
  uint64_t version = 1;                      // Each truncation increments it.
  std::string truncate_request_id;           // The ID of the truncation that produced this version.
  std::vector<AppendRecord> recent_appends;  // The appends of the latest forward pass.
  std::optional<SpeculationTree> tree;
  Clock::time_point last_used_time;
};

}  // namespace attnd
