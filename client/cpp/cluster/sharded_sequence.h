// A cluster client's sequence, whose tokens are divided into consecutive shards (context
// parallelism).
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/client_sequence.h"
#include "client/cpp/cluster/server_set.h"

namespace attnd {

// A range of a sequence's positions. To the server that stores it, it is an ordinary sequence.
struct Shard {
  // Opens a shard on the server that `choose_server` picks from `candidates`. If that server has
  // failed, it is removed from `candidates` and another one is chosen.
  static absl::StatusOr<Shard> Open(ServerCapacities& candidates,
                                    absl::FunctionRef<ServerPtr()> choose_server, OpenCall call);

  int64_t GetLength(int64_t layer) const { return sequence->GetLength(layer); }
  int64_t GetMaxLength() const { return sequence->GetMaxLength(); }

  ServerPtr server;
  std::unique_ptr<ClientSequence> sequence;
  int64_t offset = 0;  // The position of the shard's first token in the full sequence.
  // Whether ReserveTokens opened the shard. It is then kept for reuse if it becomes empty.
  bool is_reserved = false;
  // The position in the full sequence at which FreeExpiredWindowPages last examined this shard.
  int64_t last_window_check_position = 0;
};

// Each server has its own ID for a model, so a cluster derives one from the fields that identify
// the weights and their storage.
uint64_t GetClusterModelId(const ModelSpec& model);

// It is not thread-safe; a SequenceLock gives one thread access to it. Its invariants are:
//  - Between forward passes, each shard but the last ends exactly where the next one begins.
//  - The first shard holds all the token IDs, and is the only one that uses the prefix cache.
//  - If a server reports that it has lost a shard, the whole sequence is lost, and every call then
//    returns DATA_LOSS. An unreachable server fails only the call, since it may come back.
class ShardedSequence {
 public:
  // Each shard takes `shard_tokens` tokens, or more to complete a span or a tree. With 0, there is
  // only one shard.
  ShardedSequence(std::shared_ptr<const ModelSpec> model, int64_t shard_tokens, Shard first_shard);

  const std::string& handle() const { return handle_; }
  const ModelSpec& model() const { return *model_; }
  uint64_t version() const { return version_; }
  const std::vector<Shard>& shards() const { return shards_; }
  // DATA_LOSS if the sequence has been lost, in which case it has no shards.
  const absl::Status& loss_status() const { return loss_status_; }

  int64_t GetLength(int64_t layer) const;
  // Describes the sequence without calling a server. The sequence must not have been lost.
  SequenceInfo GetCachedInfo() const;
  bool HasShardOn(const std::string& address) const;
  bool HasUnreachableShard() const;

  // Resends the shards' changes whose outcome was unknown.
  absl::Status FlushPendingChanges();
  // These two take a call with one entry, and flush pending changes themselves. After an unknown
  // outcome, the same call may be repeated, and takes effect only once.
  absl::Status Truncate(const TruncateCall& call);
  absl::Status ExtendTokenIds(const ExtendCall& call);

  // The functions from here to RecordAppend require a successful FlushPendingChanges.

  // Describes the sequence by calling every shard's server, and resumes lease renewal.
  // `include_outline` requires a sequence with one shard.
  absl::StatusOr<SequenceInfo> FetchInfo(bool include_outline);
  // Each of the child's shards is on the same server as its parent.
  absl::StatusOr<std::unique_ptr<ShardedSequence>> Fork();
  // Reserves pages for `token_count` more tokens, and opens the shards that they will need.
  absl::Status ReserveTokens(int64_t token_count, ServerSet& servers);
  // Moves the shards on `address` to other servers, and drops the reserved shards there.
  absl::Status MigrateShardsFrom(const std::string& address, ServerSet& servers);
  // Adds the shards that `append` needs. `candidates` caches the servers' capacities for one step,
  // and is filled on first use.
  absl::Status AddShardsForAppend(const StepEntry& append, ServerSet& servers,
                                  ServerCapacities& candidates);
  // If `append` begins a forward pass, frees the pages of earlier shards that have left their
  // layer's sliding window. Those shards get no more appends, so their servers would not do it.
  absl::Status FreeExpiredWindowPages(const StepEntry& append);
  // Must be called after an append has succeeded.
  void RecordAppend(const StepEntry& append);

  // Truncates one layer to `length`, either now or at the next FlushPendingChanges.
  void RollBackLayer(int64_t layer, int64_t length);
  // Sets loss_status() and releases the remaining shards.
  void MarkLost(const ClusterServer& server, const absl::Status& cause);
  // Stops renewing the shards' leases until the next FetchInfo.
  void StopLeaseRenewal();
  void ReleaseShards();

 private:
  int64_t GetMaxLength() const { return shards_.back().offset + shards_.back().GetMaxLength(); }
  // Returns `status`, or the loss or outage error that it implies. After a loss, `shard` has been
  // destroyed.
  absl::Status ClassifyFailure(const Shard& shard, const absl::Status& status);
  // Does the same for a change that may have reached `shard`. The caller does not repeat a change
  // that returns DATA_LOSS, so the shards could disagree afterwards, and the sequence is lost.
  absl::Status ClassifyChangeFailure(const Shard& shard, const absl::Status& status);
  absl::Status CheckChangePreconditions(bool is_retry, uint64_t expected_version);
  // Updates the other shards after the shard at `shard_index` has applied `truncation`.
  absl::Status FinishTruncation(const TruncateCall::Entry& truncation, size_t shard_index);
  absl::StatusOr<Shard> OpenNextShard(int64_t token_count, ServerSet& servers,
                                      ServerCapacities& candidates) const;
  void RemoveEmptyShards();

  const std::shared_ptr<const ModelSpec> model_;
  const int64_t shard_tokens_;
  const std::string handle_;
  uint64_t version_ = 1;
  int64_t min_truncate_ = 0;  // The bound that results from FreeExpiredWindowPages.
  std::vector<Shard> shards_;
  std::vector<Shard> reserved_shards_;  // These are empty, and will follow `shards_`.
  // The position of the tree's first node, while the last shard may end in a speculation tree.
  std::optional<int64_t> tree_begin_;
  // Identifies the last change that was sent to a shard, so that a retry is recognized.
  std::optional<size_t> last_change_hash_;
  absl::Status loss_status_;
};

}  // namespace attnd
