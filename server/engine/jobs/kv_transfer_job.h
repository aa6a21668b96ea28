// Export and import of serialized K and V (`records` in the API), for moving a sequence between
// servers.
#pragma once

#include <string>

#include "server/engine/state/sequence_table.h"
#include "server/scheduler/scheduler.h"

namespace attnd {

// Exports or imports a range of tokens in one layer, and blocks until that is done. Returns the
// serialized tokens of an export, or "" for an import. The executor only copies pages; the slower
// conversion to or from the wire format runs on the calling thread.
absl::StatusOr<std::string> RunKvTransfer(const KvTransferCall& call, const ModelState& model,
                                          SequenceTable& table, Scheduler& scheduler,
                                          const CallContext& context);

}  // namespace attnd
