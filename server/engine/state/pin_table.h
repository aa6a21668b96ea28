// Pins, which protect cached prefixes from eviction.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "server/engine/listing.h"
#include "server/engine/state/lease_clock.h"
#include "server/engine/state/model_table.h"

namespace attnd {

// A pin references the pages of one cached prefix for as long as it has a holder. A holder is a
// client-chosen name with one lease for all of its pins, and a hold is one (holder, pin) pair. Only
// the scheduler's executor may use this class.
class PinTable {
 public:
  PinTable(PagePool& pool, const LeaseClock& clock) : pool_(pool), clock_(clock) {}

  // These add and remove a hold. They return the pin's length in tokens, or 0 if nothing is cached
  // or held.
  absl::StatusOr<int64_t> PinPrefix(const std::shared_ptr<ModelState>& model,
                                    const PrefixCall& call);
  absl::StatusOr<int64_t> UnpinPrefix(const ModelState& model, const PrefixCall& call);

  // These two ignore an unknown holder.
  void RenewHolder(const std::string& tenant, const std::string& holder);
  void ReleaseHolder(const std::string& tenant, const std::string& holder);
  // Releases the holders that have not been renewed for longer than `lease`.
  void ExpireHolders(Clock::duration lease);

  // Returns the first kMaxCallEntries matching pins in ID order. HasPin and RemovePin take these
  // IDs.
  std::vector<SequenceSummary> ListPins(const std::string& tenant,
                                        const SequenceFilter& filter) const;
  bool HasPin(const std::string& tenant, const std::string& id) const;
  void RemovePin(const std::string& tenant, const std::string& id);
  void RemoveModelPins(const ModelState& model);

  // The number of pins that lease expiry has removed since construction.
  int64_t expired_pin_count() const { return expired_pin_count_; }

 private:
  // A tenant, paired with a holder in leases_ or with a prefix's hexadecimal digest in pins_.
  using Key = std::pair<std::string, std::string>;
  struct Pin {
    std::shared_ptr<ModelState> model;
    std::unique_ptr<PagedSequence> pages;
    std::set<std::string> holders;
  };
  struct Lease {
    Clock::time_point renewal_time;
    std::set<std::string> digests;  // The holder's pins. It is never empty.
  };
  using Pins = std::map<Key, Pin>;

  Pins::const_iterator FindById(const std::string& tenant, const std::string& id) const;
  void RemoveAllHolds(const Key& pin_key);
  // Also erases the pin and the lease if this was their last hold. The arguments must not
  // refer to strings that those own.
  void RemoveHold(const std::string& tenant, const std::string& digest, const std::string& holder);

  PagePool& pool_;
  const LeaseClock& clock_;
  Pins pins_;
  std::map<Key, Lease> leases_;
  std::map<std::string, int64_t> hold_count_by_tenant_;
  int64_t hold_count_ = 0;
  int64_t expired_pin_count_ = 0;
};

}  // namespace attnd
