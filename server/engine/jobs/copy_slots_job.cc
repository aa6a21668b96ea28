#include "server/engine/jobs/copy_slots_job.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/status.h"

namespace attnd {
namespace {

// Slots that pass this check give the same result in any order, and when the call is repeated.
absl::Status CheckCopiedSlots(const CopySlotsCall& call, int64_t slot_count) {
  ATTND_RETURN_IF_ERROR(
      CheckRange("the number of source_slots", std::ssize(call.source_slots), 0, kMaxCopiedSlots));
  if (call.destination_slots.size() != call.source_slots.size()) {
    return InvalidArgumentError("destination_slots has %d values; expected %d, as in source_slots",
                                call.destination_slots.size(), call.source_slots.size());
  }
  absl::flat_hash_set<int64_t> used_slots(call.source_slots.begin(), call.source_slots.end());
  for (size_t index = 0; index < call.source_slots.size(); ++index) {
    const int64_t destination = call.destination_slots[index];
    for (const auto& [name, slot] : {std::pair("source_slots", call.source_slots[index]),
                                     std::pair("destination_slots", destination)}) {
      if (slot >= 0 && slot < slot_count) continue;
      return InvalidArgumentError("%s[%d] is %d; expected 0 to %d", name, index, slot,
                                  slot_count - 1);
    }
    if (used_slots.insert(destination).second) continue;
    return InvalidArgumentError(
        "destination_slots[%d] is %d; expected a slot that is no source and no other destination",
        index, destination);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CopySlotsJob::Start() {
  ATTND_ASSIGN_OR_RETURN(pool_, table_.FindPool(tenant_, call_.pool));
  ATTND_RETURN_IF_ERROR(CheckRange("group", call_.group, 0, std::ssize(pool_->layout.groups) - 1));
  const int64_t block_tokens = pool_->layout.groups[call_.group].block_tokens;
  ATTND_RETURN_IF_ERROR(CheckCopiedSlots(call_, pool_->block_count() * block_tokens));

  std::vector<int32_t> block_ids;
  for (const auto* slots : {&call_.source_slots, &call_.destination_slots}) {
    for (const int64_t slot : *slots)
      block_ids.push_back(static_cast<int32_t>(slot / block_tokens));
  }
  std::ranges::sort(block_ids);
  block_ids.erase(std::ranges::unique(block_ids).begin(), block_ids.end());
  blocks_ = std::make_unique<BlockList>(*pool_, call_.group, std::move(block_ids));
  blocks_->AddToRequest(request_);
  for (const int64_t slot : call_.destination_slots)
    blocks_->MarkWritten(FindBlockIndex(slot), request_);
  pool_->has_started_job = true;
  return absl::OkStatus();
}

absl::Status CopySlotsJob::Finish(absl::Status status) {
  if (status.ok()) status = CopyAllSlots();
  request_.Release();
  blocks_.reset();
  pool_->has_started_job = false;
  table_.RenewPool(tenant_, call_.pool);
  return status;
}

absl::Status CopySlotsJob::CopyAllSlots() {
  ATTND_RETURN_IF_ERROR(blocks_->InitializeBlocks());
  const int64_t page_tokens = blocks_->group().cache_layout.page_tokens;
  const std::vector<int64_t>& sources = call_.source_slots;
  const std::vector<int64_t>& destinations = call_.destination_slots;
  const auto continues_run = [&](int64_t index) {
    return destinations[index] == destinations[index - 1] + 1 &&
           destinations[index] % page_tokens != 0 && sources[index] > sources[index - 1] &&
           sources[index] / page_tokens == sources[index - 1] / page_tokens;
  };
  for (Range run; run.end < std::ssize(sources);) {
    run = {run.end, run.end + 1};
    while (run.end < std::ssize(sources) && continues_run(run.end)) ++run.end;
    ATTND_RETURN_IF_ERROR(CopyRun(run));
  }
  return absl::OkStatus();
}

absl::Status CopySlotsJob::CopyRun(Range indices) {
  // MoveTokens moves tokens toward the start of a sequence, so the two pages are presented as a
  // sequence in which the source follows the destination.
  const int64_t page_tokens = blocks_->group().cache_layout.page_tokens;
  const int64_t first_destination = call_.destination_slots[indices.begin];
  const std::array pages = {GetPageAddress(first_destination),
                            GetPageAddress(call_.source_slots[indices.begin])};
  std::vector<int64_t> source_slots;
  for (int64_t index = indices.begin; index < indices.end; ++index)
    source_slots.push_back(page_tokens + call_.source_slots[index] % page_tokens);

  std::vector<TokenMoves> moves;
  const ModelState& model = *pool_->model;
  for (const int64_t layer : blocks_->group().layers) {
    if (model.spec.layers[layer].kv_from_layer) continue;
    moves.push_back({.layer = &model.layers[layer],
                     .entry = {.pages = pages, .layer_offset = pool_->layout.layers[layer].offset},
                     .first_destination_slot = first_destination % page_tokens,
                     .source_slots = source_slots});
    for (int64_t index = indices.begin; index < indices.end; ++index)
      pool_->calibrators[layer].CopySlot(call_.source_slots[index], call_.destination_slots[index]);
  }
  Backend& backend = table_.offload().backend();
  return CallAndWait([&](auto done) { backend.MoveTokens(moves, std::move(done)); });
}

int64_t CopySlotsJob::FindBlockIndex(int64_t slot) const {
  const std::vector<int32_t>& block_ids = blocks_->block_ids();
  return std::ranges::lower_bound(block_ids, slot / blocks_->group().block_tokens) -
         block_ids.begin();
}

PageAddress CopySlotsJob::GetPageAddress(int64_t slot) const {
  const PoolLayout::Group& group = blocks_->group();
  const int64_t index = FindBlockIndex(slot);
  return blocks_->MakeBatchEntry(group.layers[0], {index, index + 1})
      .pages[slot % group.block_tokens / group.cache_layout.page_tokens];
}

}  // namespace attnd
