#include "server/engine/jobs/sequence_call_job.h"

#include <variant>

#include "common/overloaded.h"
#include "common/status.h"

namespace attnd {
namespace {

// Returns the handles whose earlier jobs `call` must wait for, as views into `call`.
std::vector<absl::string_view> GetOrderingHandles(const SequenceCall& call) {
  std::vector<absl::string_view> handles;
  const auto add_handles = [&](const auto& operation) {
    if constexpr (requires { operation.entries; }) {
      handles.reserve(operation.entries.size());
      for (const auto& entry : operation.entries) handles.emplace_back(entry.sequence);
    } else if constexpr (requires { operation.sequences; }) {
      handles.assign(operation.sequences.begin(), operation.sequences.end());
    }
  };
  // A renewal must not wait behind one sequence's long step while the other leases expire.
  if (!std::holds_alternative<RenewCall>(call)) std::visit(add_handles, call);
  return handles;
}

}  // namespace

SequenceCallJob::SequenceCallJob(const SequenceCall& call, const std::string& tenant,
                                 SequenceTable& sequences, PinTable& pins,
                                 BlockPoolTable& block_pools)
    : Job({.sequences = GetOrderingHandles(call)}),
      call_(call),
      tenant_(tenant),
      sequences_(sequences),
      pins_(pins),
      block_pools_(block_pools),
      request_(sequences.offload()) {}

absl::Status SequenceCallJob::Start() {
  if (const auto* truncate_call = std::get_if<TruncateCall>(&call_))
    sequences_.RequestTreePages(tenant_, *truncate_call, request_);
  return absl::OkStatus();
}

absl::Status SequenceCallJob::Finish(absl::Status status) {
  if (status.ok()) status = RunOperation();
  request_.Release();
  return status;
}

absl::Status SequenceCallJob::RunOperation() {
  SequenceTable& table = sequences_;
  return std::visit(
      Overloaded{
          [&](const OpenCall& call) { return StoreResult(table.OpenSequences(tenant_, call)); },
          [&](const ForkCall& call) { return StoreResult(table.ForkSequences(tenant_, call)); },
          [&](const TruncateCall& call) {
            return StoreResult(table.TruncateSequences(tenant_, call));
          },
          [&](const ReserveCall& call) { return StoreResult(table.ReserveTokens(tenant_, call)); },
          [&](const ExtendCall& call) { return StoreResult(table.ExtendTokenIds(tenant_, call)); },
          [&](const GetCall& call) { return StoreResult(table.GetSequences(tenant_, call)); },
          [&](const GetOutlineCall& call) {
            return StoreResult(table.GetSequenceMetadata(tenant_, call));
          },
          [&](const RenewCall& call) { return RenewLeases(call); },
          [&](const ReleaseCall& call) { return ReleaseHandles(call); }},
      call_);
}

absl::Status SequenceCallJob::RenewLeases(const RenewCall& call) {
  ATTND_RETURN_IF_ERROR(sequences_.RenewSequences(tenant_, call));
  for (const std::string& handle : call.sequences) {
    pins_.RenewHolder(tenant_, handle);
    block_pools_.RenewPool(tenant_, handle);
  }
  return absl::OkStatus();
}

absl::Status SequenceCallJob::ReleaseHandles(const ReleaseCall& call) {
  ATTND_RETURN_IF_ERROR(sequences_.ReleaseSequences(tenant_, call));
  for (const std::string& handle : call.sequences) {
    pins_.ReleaseHolder(tenant_, handle);
    block_pools_.ReleasePool(tenant_, handle);
  }
  return absl::OkStatus();
}

absl::Status SequenceCallJob::StoreResult(SequenceTable::InfosOrError infos) {
  ATTND_ASSIGN_OR_RETURN(result_, std::move(infos));
  return absl::OkStatus();
}

}  // namespace attnd
