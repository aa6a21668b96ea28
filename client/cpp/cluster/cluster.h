// The Service behind a cluster client. It places sequences on servers, and routes each call to the
// servers that hold the sequence's shards.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "client/cpp/cluster/sequence_registry.h"
#include "client/cpp/cluster/server_set.h"
#include "client/cpp/transport/transport_hooks.h"
#include "common/mutex.h"

namespace attnd {

// It is only for the client library's use: a SequenceCall other than a renewal or a release must
// concern one sequence, and a step must not have been split into request chunks. Thread-safe.
class Cluster final : public Service, public TransportHooks {
 public:
  // Each shard of a sequence holds `shard_tokens` tokens. With 0, sequences are not sharded.
  Cluster(ServerList server_list, int64_t shard_tokens)
      : shard_tokens_(shard_tokens), servers_(std::move(server_list)) {}

  // Sums the servers' sizes and counts, and takes their largest page size and lease. The prefix
  // cache and offload statistics are empty, and the other fields are the first server's.
  absl::StatusOr<ServerInfo> GetInfo() override;
  absl::StatusOr<std::vector<ModelInfo>> RunModelCall(const ModelCall& call) override;
  absl::StatusOr<std::vector<SequenceInfo>> RunSequenceCall(const SequenceCall& call) override;
  absl::StatusOr<int64_t> RunPrefixCall(const PrefixCall& call) override;
  absl::StatusOr<std::string> TransferKv(const KvTransferCall& call) override;
  absl::StatusOr<BlockPoolInfo> RunBlockPoolCall(const BlockPoolCall& /*call*/) override {
    return absl::UnimplementedError(
        "a cluster client has no block pools; expected a client of one server, from Connect "
        "(connect)");
  }
  StepsResult RunSteps(std::span<const Step> steps) override;
  absl::StatusOr<StepTimes> RunAttention(const AttentionArgs& args) override;

  void StopLeaseRenewal(const std::string& handle) override {
    sequences_.Detach(handle, lease_duration_);
  }

  // Returns the addresses of the servers that respond.
  absl::StatusOr<std::vector<std::string>> ListServers();
  // Returns the server address of each of a sequence's shards.
  absl::StatusOr<std::vector<std::string>> GetShardServers(const std::string& handle);
  // A draining server gets no new shards or stateless calls. An unknown `address` is NOT_FOUND.
  absl::Status SetDraining(const std::string& address, bool is_draining);
  // Moves every shard on a draining server to other servers. A sequence cannot move in the middle
  // of a forward pass or with an unresolved tree, so this fails if none has moved for `timeout`.
  absl::Status MigrateSequencesFrom(const std::string& address, std::chrono::milliseconds timeout);

 private:
  using ModelSpecPtr = std::shared_ptr<const ModelSpec>;

  // Returns null if this client has not seen the model, or has deleted it.
  ModelSpecPtr FindCachedModel(const std::string& name) ABSL_LOCKS_EXCLUDED(models_mutex_);
  absl::StatusOr<ModelSpecPtr> GetModelSpec(const std::string& name);
  absl::StatusOr<SequenceInfo> OpenSequence(const OpenCall& call);
  // Finds an unsharded sequence that another client opened, and adds it to `sequences_`.
  absl::Status AdoptSequence(const std::string& handle);
  absl::StatusOr<SequenceInfo> RunCallOnSequence(const SequenceCall& call);
  absl::StatusOr<StepTimes> LockAndRunStep(const Step& step);

  const int64_t shard_tokens_;
  ServerSet servers_;
  SequenceRegistry sequences_;
  std::atomic<std::chrono::milliseconds> lease_duration_ = std::chrono::milliseconds(0);
  std::atomic<size_t> stateless_call_count_ = 0;

  Mutex models_mutex_;
  // The models as the servers last described them.
  std::map<std::string, ModelSpecPtr> models_by_name_ ABSL_GUARDED_BY(models_mutex_);
};

}  // namespace attnd
