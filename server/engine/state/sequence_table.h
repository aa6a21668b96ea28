// The table of live sequences, with one function for each operation on them.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "proto/api/entry_error.h"
#include "proto/api/service.h"
#include "server/engine/state/sequence_state.h"

namespace attnd {

// Owns every tenant's sequences. Looking up a sequence by handle renews its lease. Only the
// scheduler's executor may use this class.
class SequenceTable {
 public:
  using SequencesById = std::map<absl::string_view, SequenceState*>;
  using InfosOrError = absl::StatusOr<std::vector<SequenceInfo>>;

  SequenceTable(OffloadManager& offload, const ModelTable& models, const LeaseClock& clock)
      : offload_(offload), pool_(offload.pool()), models_(models), clock_(clock) {}

  // Each of these validates its call, and returns one SequenceInfo per entry or new sequence.
  InfosOrError OpenSequences(const std::string& tenant, const OpenCall& call);
  InfosOrError ForkSequences(const std::string& tenant, const ForkCall& call);
  // The pages that RequestTreePages adds for `call` must be resident.
  InfosOrError TruncateSequences(const std::string& tenant, const TruncateCall& call);
  InfosOrError ReserveTokens(const std::string& tenant, const ReserveCall& call);
  InfosOrError ExtendTokenIds(const std::string& tenant, const ExtendCall& call);
  InfosOrError GetSequences(const std::string& tenant, const GetCall& call);
  InfosOrError GetSequenceMetadata(const std::string& tenant, const GetOutlineCall& call);
  // These two ignore unknown handles, and work even after the device has failed.
  absl::Status RenewSequences(const std::string& tenant, const RenewCall& call);
  absl::Status ReleaseSequences(const std::string& tenant, const ReleaseCall& call);

  // Adds to `request` the pages in which `call` will move tree nodes on the device.
  void RequestTreePages(const std::string& tenant, const TruncateCall& call,
                        ResidencyRequest& request);

  // Returns the sequence, or adds an error and returns null if it is not one of `model`.
  SequenceState* FindModelSequence(const ModelState& model, const std::string& handle,
                                   int64_t entry_index, EntryErrorList& errors);
  void RenewLease(SequenceState& sequence) const { sequence.last_used_time = clock_.Now(); }
  // Releases the sequences that have been unused for longer than `lease`, and returns their count.
  int64_t ExpireSequences(Clock::duration lease);

  // Adds the sequence's `unreported_prefix_usage`, which must be set, to the prefix cache's totals,
  // and returns it. Only hit tokens below `position`, where its first step starts, are counted.
  PrefixUsage RecordPrefixUsage(SequenceState& sequence, int64_t position);
  PrefixCacheInfo GetPrefixCacheInfo() const;

  const SequencesById& sequences_by_id() const { return sequences_by_id_; }
  OffloadManager& offload() const { return offload_; }
  int64_t size() const { return std::ssize(sequences_by_handle_); }

 private:
  using Sequences = std::vector<SequenceState*>;
  struct TenantCounts {
    int64_t sequence_count = 0;
    int64_t token_id_count = 0;
  };

  // Returns null if `tenant` has no such sequence.
  SequenceState* FindSequence(const std::string& tenant, const std::string& handle);
  // Returns the sequence of each entry. Fails if one is unknown, or if the device has failed.
  template <class Entry>
  absl::StatusOr<Sequences> FindEntrySequences(const std::string& tenant,
                                               const std::vector<Entry>& entries);
  // Returns the sequence that an earlier attempt of the same open or fork created, or null.
  SequenceState* FindByIdempotencyKey(const std::string& key);

  // Checks that the tenant of `model` may add these amounts.
  absl::Status CheckTenantLimits(const ModelState& model, int64_t sequence_count,
                                 int64_t table_entry_count, int64_t token_id_count);
  void AddTenantCounts(const ModelState& model, TenantCounts added);
  // Runs `update`, and accounts for the token IDs that it adds to or removes from `sequences`.
  absl::Status TrackTokenIdCount(const Sequences& sequences,
                                 absl::FunctionRef<absl::Status()> update);
  // Assigns a new handle to `sequence`, and takes ownership of it.
  SequenceState* InsertSequence(std::unique_ptr<SequenceState> sequence,
                                std::string idempotency_key);
  void EraseSequence(SequenceState& sequence);

  OffloadManager& offload_;
  PagePool& pool_;
  const ModelTable& models_;
  const LeaseClock& clock_;
  absl::flat_hash_map<std::string, std::unique_ptr<SequenceState>> sequences_by_handle_;
  absl::flat_hash_map<std::string, SequenceState*> sequences_by_idempotency_key_;
  SequencesById sequences_by_id_;
  int64_t total_token_id_count_ = 0;
  absl::flat_hash_map<std::string, TenantCounts> counts_by_tenant_;
  PrefixUsage total_prefix_usage_;
};

// Fails with an error for each of `entries` whose `sequence` also appears in an earlier entry.
template <class Entry>
absl::Status CheckDistinctSequences(const std::vector<Entry>& entries) {
  if (entries.size() < 2) return absl::OkStatus();
  EntryErrorList errors;
  absl::flat_hash_map<absl::string_view, int64_t> first_index_by_handle(entries.size());
  for (int64_t index = 0; index < std::ssize(entries); ++index) {
    const auto [first_use, is_new] = first_index_by_handle.emplace(entries[index].sequence, index);
    if (is_new) continue;
    errors.Add({index, Reason::kBadValue},
               absl::StrFormat("sequence is also in entries[%d]; expected each once per call",
                               first_use->second));
  }
  return errors.ToStatus();
}

}  // namespace attnd
