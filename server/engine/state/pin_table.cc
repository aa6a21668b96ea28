#include "server/engine/state/pin_table.h"

#include "absl/strings/escaping.h"
#include "common/status.h"
#include "common/tenant_limit.h"
#include "server/engine/state/page_allocation.h"
#include "server/engine/state/prefixes.h"

namespace attnd {
namespace {

constexpr int64_t kMaxPinsPerModel = 256;
// A hold takes at most about 500 bytes, so this limit amounts to 128 MiB.
constexpr TenantLimit kPinHoldLimit{"pins, counted once per holder", 1 << 18};
// A pin's ID is a prefix of its digest, with the same length as a sequence's ID.
constexpr size_t kPinIdLength = kRandomIdLength / 2;

std::string GetHexDigest(const BlockHashChain& chain) {
  const Digest& digest = chain.GetDigest(chain.page_count());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

// If the call names no holder, the digest serves as one, so that the pin has its own lease.
std::string GetHolder(const PrefixCall& call, const std::string& digest) {
  return call.holder.empty() ? digest : call.holder;
}

}  // namespace

absl::StatusOr<int64_t> PinTable::PinPrefix(const std::shared_ptr<ModelState>& model,
                                            const PrefixCall& call) {
  ATTND_RETURN_IF_ERROR(
      CheckRange("holder's length", std::ssize(call.holder), 0, kMaxRequestIdBytes));
  ATTND_ASSIGN_OR_RETURN(const BlockHashChain chain, BuildHashChain(*model, call.prefix));
  ATTND_RETURN_IF_ERROR(CheckPrefixCacheEnabled(*model, call.prefix.ids));
  const PrefixCache::Hit hit = model->prefix_cache->FindLongestPrefix(chain, kMaxTokenIds);
  if (hit.token_count == 0) return 0;
  if (!IsWithinQuota(*model, hit))
    return EntryErrorList::FailAllEntries(1, Reason::kQuota,
                                          FormatOverQuotaMessage(*model->layout.quota));

  const std::string& tenant = model->tenant;
  const std::string digest = GetHexDigest(chain);
  const std::string holder = GetHolder(call, digest);
  const auto existing = pins_.find({tenant, digest});
  const bool is_new_pin = existing == pins_.end();
  if (is_new_pin && model->pin_count >= kMaxPinsPerModel) {
    return EntryErrorList::FailAllEntries(
        1, Reason::kQuota,
        absl::StrCat("the model has ", kMaxPinsPerModel, " pins, which is the limit"));
  }
  if (is_new_pin || !existing->second.holders.contains(holder)) {
    int64_t& tenant_hold_count = hold_count_by_tenant_[tenant];
    if (const auto message =
            kPinHoldLimit.DescribeExcess(tenant, {tenant_hold_count, hold_count_}, 1)) {
      return EntryErrorList::FailAllEntries(1, Reason::kQuota, *message);
    }
    ++tenant_hold_count;
    ++hold_count_;
  }
  if (is_new_pin) ++model->pin_count;
  Pin& pin = pins_[{tenant, digest}];
  pin.model = model;
  pin.pages = std::make_unique<PagedSequence>(pool_, model->layout, hit.token_count, hit.tables);
  pin.holders.insert(holder);
  Lease& lease = leases_[{tenant, holder}];
  lease.renewal_time = clock_.Now();
  lease.digests.insert(digest);
  return hit.token_count;
}

absl::StatusOr<int64_t> PinTable::UnpinPrefix(const ModelState& model, const PrefixCall& call) {
  ATTND_ASSIGN_OR_RETURN(const BlockHashChain chain, BuildHashChain(model, call.prefix));
  const std::string digest = GetHexDigest(chain);
  const std::string holder = GetHolder(call, digest);
  const auto pin = pins_.find({model.tenant, digest});
  if (pin == pins_.end() || !pin->second.holders.contains(holder)) return 0;
  const int64_t token_count = pin->second.pages->pass_end();
  RemoveHold(model.tenant, digest, holder);
  return token_count;
}

void PinTable::RenewHolder(const std::string& tenant, const std::string& holder) {
  if (leases_.empty()) return;
  if (const auto lease = leases_.find({tenant, holder}); lease != leases_.end())
    lease->second.renewal_time = clock_.Now();
}

void PinTable::ReleaseHolder(const std::string& tenant, const std::string& holder) {
  if (leases_.empty()) return;
  const auto lease = leases_.find({tenant, holder});
  if (lease == leases_.end()) return;
  // This is a copy, because RemoveHold modifies the original.
  const std::set<std::string> digests = lease->second.digests;
  for (const std::string& digest : digests) RemoveHold(tenant, digest, holder);
}

void PinTable::ExpireHolders(Clock::duration lease) {
  const Clock::time_point now = clock_.Now();
  std::vector<Key> expired_keys;
  for (const auto& [key, holder_lease] : leases_) {
    if (now - holder_lease.renewal_time > lease) expired_keys.push_back(key);
  }
  const int64_t initial_pin_count = std::ssize(pins_);
  for (const auto& [tenant, holder] : expired_keys) ReleaseHolder(tenant, holder);
  expired_pin_count_ += initial_pin_count - std::ssize(pins_);
}

std::vector<SequenceSummary> PinTable::ListPins(const std::string& tenant,
                                                const SequenceFilter& filter) const {
  const Clock::time_point now = clock_.Now();
  std::vector<SequenceSummary> summaries;
  for (const auto& [key, pin] :
       std::ranges::subrange(pins_.upper_bound({tenant, filter.after}), pins_.end())) {
    if (key.first != tenant || std::ssize(summaries) == kMaxCallEntries) break;
    std::string id = key.second.substr(0, kPinIdLength);
    const std::string& model_name = pin.model->spec.name;
    if (id <= filter.after || (!filter.model.empty() && filter.model != model_name)) continue;
    Clock::duration idle_time = Clock::duration::max();
    for (const std::string& holder : pin.holders)
      idle_time = std::min(idle_time, now - leases_.at({tenant, holder}).renewal_time);
    summaries.push_back({.id = std::move(id),
                         .model = model_name,
                         .token_count = pin.pages->pass_end(),
                         .bytes = pin.pages->CountBytes(),
                         .idle_time = idle_time,
                         .is_pinned = true});
  }
  return summaries;
}

bool PinTable::HasPin(const std::string& tenant, const std::string& id) const {
  return FindById(tenant, id) != pins_.end();
}

void PinTable::RemovePin(const std::string& tenant, const std::string& id) {
  if (const auto pin = FindById(tenant, id); pin != pins_.end()) RemoveAllHolds(pin->first);
}

void PinTable::RemoveModelPins(const ModelState& model) {
  for (auto next = pins_.lower_bound({model.tenant, ""}); model.pin_count > 0;) {
    const auto pin = next++;
    if (pin->second.model.get() == &model) RemoveAllHolds(pin->first);
  }
}

PinTable::Pins::const_iterator PinTable::FindById(const std::string& tenant,
                                                  const std::string& id) const {
  const auto pin = pins_.lower_bound({tenant, id});
  const bool is_match = pin != pins_.end() && pin->first.first == tenant &&
                        pin->first.second.compare(0, kPinIdLength, id) == 0;
  return is_match ? pin : pins_.end();
}

void PinTable::RemoveAllHolds(const Key& pin_key) {
  // These are copies, because removing the last hold erases the originals.
  const auto [tenant, digest] = Key(pin_key);
  const std::set<std::string> holders = pins_.at(pin_key).holders;
  for (const std::string& holder : holders) RemoveHold(tenant, digest, holder);
}

void PinTable::RemoveHold(const std::string& tenant, const std::string& digest,
                          const std::string& holder) {
  --hold_count_;
  --hold_count_by_tenant_[tenant];
  const auto lease = leases_.find({tenant, holder});
  lease->second.digests.erase(digest);
  if (lease->second.digests.empty()) leases_.erase(lease);
  const auto pin = pins_.find({tenant, digest});
  pin->second.holders.erase(holder);
  if (!pin->second.holders.empty()) return;
  --pin->second.model->pin_count;
  pins_.erase(pin);
}

}  // namespace attnd
