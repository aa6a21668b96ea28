#include "server/engine/listing.h"

#include <algorithm>

#include "common/status.h"
#include "server/engine/pools/block_pool_table.h"
#include "server/engine/state/pin_table.h"

namespace attnd {

std::vector<SequenceSummary> ListCacheUsers(const SequenceTable& table, const PinTable& pins,
                                            const BlockPoolTable& pools, const std::string& tenant,
                                            const SequenceFilter& filter, Clock::time_point now) {
  std::vector<const SequenceState*> sequences;
  for (auto entry = table.sequences_by_id().upper_bound(filter.after);
       entry != table.sequences_by_id().end() && std::ssize(sequences) < kMaxCallEntries; ++entry) {
    const ModelState& model = *entry->second->model;
    if (model.tenant == tenant && (filter.model.empty() || filter.model == model.spec.name))
      sequences.push_back(entry->second);
  }
  std::vector<SequenceSummary> summaries = pins.ListPins(tenant, filter);
  summaries.append_range(pools.ListPools(tenant, filter));
  for (const SequenceState* sequence : sequences) {
    const PagedSequence& cache = sequence->cache;
    summaries.push_back({std::string(sequence->id()), sequence->model->spec.name,
                         std::ranges::max(cache.lengths()), cache.CountBytes(),
                         now - sequence->last_used_time});
  }
  std::ranges::sort(summaries, {}, &SequenceSummary::id);
  summaries.resize(Min(std::ssize(summaries), kMaxCallEntries));
  return summaries;
}

absl::StatusOr<ReleaseCall> RemovePinsAndPrepareRelease(const SequenceTable& table, PinTable& pins,
                                                        const BlockPoolTable& pools,
                                                        const std::string& tenant,
                                                        const std::vector<std::string>& ids) {
  ATTND_RETURN_IF_ERROR(CheckRange("the number of ids", std::ssize(ids), 0, kMaxCallEntries));
  ReleaseCall call;
  for (const std::string& id : ids) {
    if (pins.HasPin(tenant, id)) continue;
    if (const BlockPoolState* pool = pools.FindPoolById(tenant, id)) {
      call.sequences.push_back(pool->handle);
      continue;
    }
    const auto found = table.sequences_by_id().find(id);
    if (found == table.sequences_by_id().end() || found->second->model->tenant != tenant)
      return absl::NotFoundError("there is no sequence with the id " + EscapeForMessage(id) +
                                 ", and no pin or block pool");
    call.sequences.push_back(found->second->handle);
  }
  for (const std::string& id : ids) pins.RemovePin(tenant, id);
  return call;
}

}  // namespace attnd
