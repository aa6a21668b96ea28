#include "server/engine/state/sequence_table.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/random_id.h"
#include "common/status.h"
#include "common/tenant_limit.h"
#include "server/engine/state/page_allocation.h"
#include "server/engine/state/prefixes.h"
#include "server/engine/state/sequence_metadata.h"
#include "server/engine/state/truncate.h"

namespace attnd {
namespace {

constexpr TenantLimit kSequenceLimit{"sequences", kMaxSequences};
// A fork copies block tables and token IDs but allocates no pages, so the cache's size bounds
// neither. Each of these limits amounts to 1 GiB.
constexpr TenantLimit kTableEntryLimit{"block-table entries", 1 << 27};
constexpr TenantLimit kTokenIdLimit{"token ids", 1 << 28};

absl::Status CheckRequestId(const std::string& request_id, int64_t min_bytes) {
  if (request_id.empty()) return absl::OkStatus();
  return CheckRange("request_id's length", std::ssize(request_id), min_bytes, kMaxRequestIdBytes);
}

absl::Status CheckEntryCount(int64_t count, int64_t max_count = kMaxCallEntries) {
  return CheckRange("the number of sequences", count, 0, max_count);
}

// Returns the key of the sequence that an open or a fork creates for `entry_index`, or "" if the
// call has no request ID. `source` is the model's name or the forked handle.
std::string MakeIdempotencyKey(const std::string& tenant, absl::string_view operation,
                               int64_t entry_index, const std::string& request_id,
                               const std::string& source) {
  if (request_id.empty()) return "";
  return absl::StrCat(tenant, " ", operation, " ", entry_index, " ", request_id.size(), " ",
                      request_id, source);
}

void AddUnknownHandleError(const std::string& handle, int64_t entry_index, EntryErrorList& errors) {
  errors.Add({entry_index, Reason::kUnknownHandle},
             absl::StrCat("there is no sequence ", EscapeForMessage(handle),
                          ": it was released, its lease expired, or the server restarted"));
}

std::vector<SequenceInfo> DescribeSequences(const std::vector<SequenceState*>& sequences) {
  std::vector<SequenceInfo> infos;
  infos.reserve(sequences.size());
  for (const SequenceState* sequence : sequences) {
    infos.push_back({.handle = sequence->handle,
                     .model = sequence->model->spec.name,
                     .version = sequence->version,
                     .lengths = sequence->cache.lengths(),
                     .min_truncate = sequence->cache.min_truncate(),
                     .named_tokens = std::ssize(sequence->hash_chain.ids()),
                     .model_id = sequence->model->id});
  }
  return infos;
}

int64_t CountTokenIds(const std::vector<SequenceState*>& sequences) {
  int64_t count = 0;
  for (const SequenceState* sequence : sequences) count += std::ssize(sequence->hash_chain.ids());
  return count;
}

}  // namespace

template <class Entry>
absl::StatusOr<SequenceTable::Sequences> SequenceTable::FindEntrySequences(
    const std::string& tenant, const std::vector<Entry>& entries) {
  ATTND_RETURN_IF_ERROR(offload_.backend().health());
  EntryErrorList errors;
  Sequences sequences;
  const auto add_sequence = [&](const std::string& handle) {
    SequenceState* const sequence = FindSequence(tenant, handle);
    if (sequence == nullptr) AddUnknownHandleError(handle, std::ssize(sequences), errors);
    sequences.push_back(sequence);
  };
  for (const Entry& entry : entries) {
    if constexpr (std::is_same_v<Entry, std::string>) {
      add_sequence(entry);
    } else {
      add_sequence(entry.sequence);
    }
  }
  ATTND_RETURN_IF_ERROR(errors.ToStatus());
  return sequences;
}

SequenceTable::InfosOrError SequenceTable::OpenSequences(const std::string& tenant,
                                                         const OpenCall& call) {
  ATTND_RETURN_IF_ERROR(CheckRequestId(call.request_id, kMinSecretRequestIdBytes));
  // One sequence's metadata may have millions of token IDs, so an import opens only one sequence.
  ATTND_RETURN_IF_ERROR(CheckRange("count", call.count, 0, call.outline ? 1 : kMaxCallEntries));
  ATTND_RETURN_IF_ERROR(offload_.backend().health());
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<ModelState> model,
                         models_.FindModel(tenant, call.model));
  const auto make_key = [&](int64_t index) {
    return MakeIdempotencyKey(tenant, "open", index, call.request_id, call.model);
  };
  Sequences sequences;
  for (int64_t index = 0; index < call.count; ++index)
    sequences.push_back(FindByIdempotencyKey(make_key(index)));
  const int64_t new_count = std::ranges::count(sequences, nullptr);
  if (new_count == 0) return DescribeSequences(sequences);

  if (call.outline) ATTND_RETURN_IF_ERROR(CheckMetadata(*model, *call.outline));
  ATTND_ASSIGN_OR_RETURN(BlockHashChain chain, BuildHashChain(*model, call.prefix));
  const PrefixCache::Hit hit = call.outline ? FindPrefixForImport(*model, chain, *call.outline)
                                            : FindPrefixForOpen(*model, chain);
  hit.UpdateChain(chain);
  const int64_t token_id_count = std::ssize(chain.ids());
  int64_t table_entry_count = 0;
  for (const BlockTable& table : hit.tables) table_entry_count += std::ssize(table.pages);
  ATTND_RETURN_IF_ERROR(CheckTenantLimits(*model, new_count, new_count * table_entry_count,
                                          new_count * token_id_count));
  ATTND_RETURN_IF_ERROR(CheckPrefixCacheEnabled(*model, call.prefix.ids));

  for (int64_t index = 0; index < call.count; ++index) {
    if (sequences[index] != nullptr) continue;
    auto sequence = std::make_unique<SequenceState>(model, offload_, hit, chain, call.prefix.salt);
    if (call.outline) {
      ATTND_RETURN_IF_ERROR(BeginImport(*call.outline, *sequence, offload_));
    } else if (token_id_count > 0) {
      sequence->unreported_prefix_usage =
          std::make_shared<PrefixUsage>(PrefixUsage{token_id_count, hit.token_count, hit.bytes});
    }
    sequences[index] = InsertSequence(std::move(sequence), make_key(index));
  }
  return DescribeSequences(sequences);
}

SequenceTable::InfosOrError SequenceTable::ForkSequences(const std::string& tenant,
                                                         const ForkCall& call) {
  ATTND_RETURN_IF_ERROR(CheckRequestId(call.request_id, kMinSecretRequestIdBytes));
  ATTND_RETURN_IF_ERROR(CheckEntryCount(std::ssize(call.sequences)));
  ATTND_ASSIGN_OR_RETURN(const Sequences sources, FindEntrySequences(tenant, call.sequences));
  if (sources.empty()) return std::vector<SequenceInfo>();
  const auto make_key = [&](int64_t index) {
    return MakeIdempotencyKey(tenant, "fork", index, call.request_id, call.sequences[index]);
  };

  EntryErrorList errors;
  Sequences forks;  // An element is null unless an earlier attempt of this call created it.
  int64_t table_entry_count = 0;
  int64_t token_id_count = 0;
  for (int64_t index = 0; index < std::ssize(sources); ++index) {
    forks.push_back(FindByIdempotencyKey(make_key(index)));
    if (forks.back() != nullptr) continue;
    table_entry_count += sources[index]->cache.CountTableEntries();
    token_id_count += std::ssize(sources[index]->hash_chain.ids());
    sources[index]->CheckBetweenPasses("fork", index, errors);
  }
  ATTND_RETURN_IF_ERROR(errors.ToStatus());
  ATTND_RETURN_IF_ERROR(CheckTenantLimits(*sources[0]->model, std::ranges::count(forks, nullptr),
                                          table_entry_count, token_id_count));

  // A reservation guarantees that appends need no new page. A fork shares the source's last page,
  // so a source with a reservation copies that page now, before any fork is inserted.
  std::vector<std::unique_ptr<SequenceState>> new_forks(forks.size());
  std::vector<EntryPageRequest> page_requests;
  absl::flat_hash_set<SequenceState*> reserving_sources;
  for (int64_t index = 0; index < std::ssize(sources); ++index) {
    if (forks[index] != nullptr) continue;
    SequenceState* source = sources[index];
    new_forks[index] = std::make_unique<SequenceState>(source, offload_);
    if (source->cache.reserved_end() > source->cache.pass_end() &&
        reserving_sources.insert(source).second) {
      page_requests.push_back({index, source, source->cache.reserved_end()});
    }
  }
  ATTND_RETURN_IF_ERROR(
      AllocateSequencePages(page_requests, PagedSequence::Purpose::kReservation, offload_));
  for (int64_t index = 0; index < std::ssize(forks); ++index) {
    if (new_forks[index])
      forks[index] = InsertSequence(std::move(new_forks[index]), make_key(index));
  }
  return DescribeSequences(forks);
}

void SequenceTable::RequestTreePages(const std::string& tenant, const TruncateCall& call,
                                     ResidencyRequest& request) {
  for (const TruncateCall::Entry& entry : call.entries) {
    SequenceState* const sequence = entry.path ? FindSequence(tenant, entry.sequence) : nullptr;
    if (sequence == nullptr) continue;
    const std::optional<SpeculationTree>& tree = sequence->tree;
    if (!tree) continue;
    const Range node_slots{tree->begin, Min(tree->end(), sequence->cache.pass_end())};
    for (int64_t layer = 0; layer < std::ssize(sequence->model->layers); ++layer)
      request.AddTable(sequence->device_table, layer, node_slots);
  }
}

SequenceTable::InfosOrError SequenceTable::TruncateSequences(const std::string& tenant,
                                                             const TruncateCall& call) {
  ATTND_RETURN_IF_ERROR(CheckRequestId(call.request_id, /*min_bytes=*/1));
  ATTND_RETURN_IF_ERROR(CheckEntryCount(std::ssize(call.entries)));
  ATTND_RETURN_IF_ERROR(CheckDistinctSequences(call.entries));
  ATTND_ASSIGN_OR_RETURN(const Sequences sequences, FindEntrySequences(tenant, call.entries));
  ATTND_RETURN_IF_ERROR(
      TrackTokenIdCount(sequences, [&] { return ApplyTruncations(call, sequences, offload_); }));
  return DescribeSequences(sequences);
}

SequenceTable::InfosOrError SequenceTable::ReserveTokens(const std::string& tenant,
                                                         const ReserveCall& call) {
  ATTND_RETURN_IF_ERROR(CheckEntryCount(std::ssize(call.entries)));
  ATTND_RETURN_IF_ERROR(CheckDistinctSequences(call.entries));
  ATTND_ASSIGN_OR_RETURN(const Sequences sequences, FindEntrySequences(tenant, call.entries));
  std::vector<EntryPageRequest> page_requests;
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    const ReserveCall::Entry& entry = call.entries[index];
    const int64_t length = sequences[index]->cache.pass_end();
    absl::Status status = CheckRange("tokens", entry.token_count, 0, kMaxSequenceTokens - length);
    status.Update(CheckRange("context_position", entry.context_position, 0, kMaxSequenceTokens));
    ATTND_RETURN_IF_ERROR(PrefixErrorPath("entries", index, status));
    if (entry.token_count > 0)
      page_requests.push_back({index, sequences[index], length + entry.token_count});
  }
  ATTND_RETURN_IF_ERROR(
      AllocateSequencePages(page_requests, PagedSequence::Purpose::kReservation, offload_));
  for (size_t index = 0; index < sequences.size(); ++index) {
    const int64_t position = call.entries[index].context_position;
    if (position > 0 && !sequences[index]->tree) sequences[index]->cache.FreeWindowPages(position);
  }
  return DescribeSequences(sequences);
}

SequenceTable::InfosOrError SequenceTable::ExtendTokenIds(const std::string& tenant,
                                                          const ExtendCall& call) {
  ATTND_RETURN_IF_ERROR(CheckEntryCount(std::ssize(call.entries)));
  ATTND_RETURN_IF_ERROR(CheckDistinctSequences(call.entries));
  ATTND_ASSIGN_OR_RETURN(const Sequences sequences, FindEntrySequences(tenant, call.entries));
  if (sequences.empty()) return std::vector<SequenceInfo>();
  int64_t token_id_count = 0;
  for (const ExtendCall::Entry& entry : call.entries) token_id_count += std::ssize(entry.ids);
  ATTND_RETURN_IF_ERROR(CheckTenantLimits(*sequences[0]->model, /*sequence_count=*/0,
                                          /*table_entry_count=*/0, token_id_count));
  ATTND_RETURN_IF_ERROR(
      TrackTokenIdCount(sequences, [&] { return RegisterTokenIds(call, sequences); }));
  return DescribeSequences(sequences);
}

SequenceTable::InfosOrError SequenceTable::GetSequences(const std::string& tenant,
                                                        const GetCall& call) {
  ATTND_RETURN_IF_ERROR(CheckEntryCount(std::ssize(call.sequences)));
  ATTND_ASSIGN_OR_RETURN(const Sequences sequences, FindEntrySequences(tenant, call.sequences));
  return DescribeSequences(sequences);
}

SequenceTable::InfosOrError SequenceTable::GetSequenceMetadata(const std::string& tenant,
                                                               const GetOutlineCall& call) {
  // One sequence's metadata may have millions of token IDs.
  ATTND_RETURN_IF_ERROR(CheckEntryCount(std::ssize(call.sequences), /*max_count=*/1));
  ATTND_ASSIGN_OR_RETURN(const Sequences sequences, FindEntrySequences(tenant, call.sequences));
  std::vector<SequenceInfo> infos = DescribeSequences(sequences);
  for (size_t index = 0; index < infos.size(); ++index) {
    ATTND_ASSIGN_OR_RETURN(infos[index].outline, ExportMetadata(*sequences[index]));
  }
  return infos;
}

absl::Status SequenceTable::RenewSequences(const std::string& tenant, const RenewCall& call) {
  ATTND_RETURN_IF_ERROR(CheckEntryCount(std::ssize(call.sequences)));
  // The lookup itself renews the lease.
  for (const std::string& handle : call.sequences) FindSequence(tenant, handle);
  return absl::OkStatus();
}

absl::Status SequenceTable::ReleaseSequences(const std::string& tenant, const ReleaseCall& call) {
  ATTND_RETURN_IF_ERROR(CheckEntryCount(std::ssize(call.sequences)));
  for (const std::string& handle : call.sequences) {
    if (SequenceState* sequence = FindSequence(tenant, handle)) EraseSequence(*sequence);
  }
  return absl::OkStatus();
}

int64_t SequenceTable::ExpireSequences(Clock::duration lease) {
  const Clock::time_point now = clock_.Now();
  Sequences expired_sequences;
  for (const auto& [handle, sequence] : sequences_by_handle_) {
    // A sequence in a residency request belongs to a started job, which holds a pointer to it.
    if (!sequence->device_table.is_requested() && now - sequence->last_used_time > lease)
      expired_sequences.push_back(sequence.get());
  }
  for (SequenceState* sequence : expired_sequences) EraseSequence(*sequence);
  return std::ssize(expired_sequences);
}

SequenceState* SequenceTable::FindSequence(const std::string& tenant, const std::string& handle) {
  const auto found = sequences_by_handle_.find(handle);
  if (found == sequences_by_handle_.end() || found->second->model->tenant != tenant) return nullptr;
  RenewLease(*found->second);
  return found->second.get();
}

SequenceState* SequenceTable::FindModelSequence(const ModelState& model, const std::string& handle,
                                                int64_t entry_index, EntryErrorList& errors) {
  SequenceState* const sequence = FindSequence(model.tenant, handle);
  if (sequence == nullptr) {
    AddUnknownHandleError(handle, entry_index, errors);
    return nullptr;
  }
  if (sequence->model.get() == &model) return sequence;
  errors.Add(
      {entry_index, Reason::kBadValue},
      absl::StrCat("sequence belongs to model ", EscapeForMessage(sequence->model->spec.name),
                   "; expected a sequence of model ", EscapeForMessage(model.spec.name)));
  return nullptr;
}

SequenceState* SequenceTable::FindByIdempotencyKey(const std::string& key) {
  const auto found = sequences_by_idempotency_key_.find(key);
  if (found == sequences_by_idempotency_key_.end()) return nullptr;
  RenewLease(*found->second);
  return found->second;
}

PrefixUsage SequenceTable::RecordPrefixUsage(SequenceState& sequence, int64_t position) {
  PrefixUsage usage = std::exchange(*sequence.unreported_prefix_usage, {});
  sequence.unreported_prefix_usage.reset();
  // If the client truncated the cached prefix, it recomputes the rest, which is therefore no hit.
  if (position < usage.hit_tokens) {
    usage.hit_bytes = usage.hit_bytes / usage.hit_tokens * position;
    usage.hit_tokens = position;
  }
  total_prefix_usage_ += usage;
  return usage;
}

PrefixCacheInfo SequenceTable::GetPrefixCacheInfo() const {
  return {.idle_bytes = pool_.idle_bytes(),
          .asked_tokens = total_prefix_usage_.queried_tokens,
          .hit_tokens = total_prefix_usage_.hit_tokens,
          .hit_bytes = total_prefix_usage_.hit_bytes,
          .evicted_bytes = pool_.evicted_bytes()};
}

absl::Status SequenceTable::CheckTenantLimits(const ModelState& model, int64_t sequence_count,
                                              int64_t table_entry_count, int64_t token_id_count) {
  const std::string& tenant = model.tenant;
  const TenantCounts counts = counts_by_tenant_[tenant];
  for (const std::optional<std::string>& message :
       {kTokenIdLimit.DescribeExcess(tenant, {counts.token_id_count, total_token_id_count_},
                                     token_id_count),
        kSequenceLimit.DescribeExcess(tenant, {counts.sequence_count, size()}, sequence_count),
        kTableEntryLimit.DescribeExcess(
            tenant, {model.layout.quota->reference_count, pool_.total_reference_count()},
            table_entry_count)}) {
    if (message)
      return EntryErrorList::FailAllEntries(Max(1, sequence_count), Reason::kQuota, *message);
  }
  return absl::OkStatus();
}

void SequenceTable::AddTenantCounts(const ModelState& model, TenantCounts added) {
  TenantCounts& counts = counts_by_tenant_[model.tenant];
  counts.sequence_count += added.sequence_count;
  counts.token_id_count += added.token_id_count;
  total_token_id_count_ += added.token_id_count;
}

absl::Status SequenceTable::TrackTokenIdCount(const Sequences& sequences,
                                              absl::FunctionRef<absl::Status()> update) {
  if (sequences.empty()) return absl::OkStatus();
  const int64_t initial_count = CountTokenIds(sequences);
  absl::Status status = update();
  // A call's sequences all have the same tenant, so any of their models identifies it.
  AddTenantCounts(*sequences[0]->model,
                  {.token_id_count = CountTokenIds(sequences) - initial_count});
  return status;
}

SequenceState* SequenceTable::InsertSequence(std::unique_ptr<SequenceState> sequence,
                                             std::string idempotency_key) {
  SequenceState* inserted = sequence.get();
  do {
    inserted->handle = GenerateRandomId();
  } while (!sequences_by_id_.emplace(inserted->id(), inserted).second);
  inserted->idempotency_key = std::move(idempotency_key);
  RenewLease(*inserted);
  ++inserted->model->sequence_count;
  AddTenantCounts(*inserted->model, {1, std::ssize(inserted->hash_chain.ids())});
  if (!inserted->idempotency_key.empty())
    sequences_by_idempotency_key_[inserted->idempotency_key] = inserted;
  sequences_by_handle_[inserted->handle] = std::move(sequence);
  return inserted;
}

void SequenceTable::EraseSequence(SequenceState& sequence) {
  --sequence.model->sequence_count;
  AddTenantCounts(*sequence.model, {-1, -std::ssize(sequence.hash_chain.ids())});
  sequences_by_idempotency_key_.erase(sequence.idempotency_key);
  sequences_by_id_.erase(sequence.id());
  sequences_by_handle_.erase(sequences_by_handle_.find(sequence.handle));
}

}  // namespace attnd
