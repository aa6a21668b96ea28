#include "server/engine/jobs/attention_job.h"

#include <algorithm>

#include "common/status.h"
#include "proto/api/entry_error.h"
#include "server/engine/jobs/key_ranges.h"
#include "server/engine/state/page_allocation.h"

namespace attnd {

absl::Status AttentionJob::Prepare() {
  if (args_.q.batch_size == 0) return absl::OkStatus();
  stored_key_counts_.resize(Max(args_.k.batch_size, args_.v.batch_size));
  for (int64_t row = 0; row < args_.q.batch_size; ++row) {
    int64_t& key_count = stored_key_counts_[row % stored_key_counts_.size()];
    key_count = Max(key_count, GetRowKeyCount(args_, row));
    key_ranges_.push_back(ComputeRowKeyRanges(args_, row));
  }
  ATTND_RETURN_IF_ERROR(CheckRowMagnitudes("k", args_.k, /*is_read_as_v=*/false));
  ATTND_RETURN_IF_ERROR(CheckRowMagnitudes("v", args_.v, /*is_read_as_v=*/true));
  for (int64_t row = 0; args_.mask && row < args_.mask->batch_size; ++row) {
    ATTND_ASSIGN_OR_RETURN(masks_.emplace_back(), KeyMask::FromTensor(args_.mask->GetRow(row)));
  }
  return absl::OkStatus();
}

absl::Status AttentionJob::CheckRowMagnitudes(const char* name, const BatchedTensorView& tensor,
                                              bool is_read_as_v) const {
  for (int64_t row = 0; row < tensor.batch_size; ++row) {
    const int64_t key_count =
        tensor.batch_size > 1 ? stored_key_counts_[row] : std::ranges::max(stored_key_counts_);
    const float max_magnitude = ComputeMaxMagnitude(tensor.GetRow(row).Tokens(0, key_count));
    const MagnitudeCheck result = ClassifyMagnitude(DataType::kF32, max_magnitude, is_read_as_v);
    if (result == MagnitudeCheck::kValueTooLarge) {
      return InvalidArgumentError("row %d of %s holds a value of magnitude %g; expected at most %g",
                                  row, name, max_magnitude, kMaxValueMagnitude);
    }
    if (result == MagnitudeCheck::kNotFinite) {
      return InvalidArgumentError(
          "row %d of %s holds NaN or infinity; expected finite values, even for masked keys", row,
          name);
    }
  }
  return absl::OkStatus();
}

absl::Status AttentionJob::Start() {
  PagePool& pool = offload().pool();
  TenantQuota& quota = *models_.GetOrCreateQuota(tenant_);
  const int64_t page_tokens = offload().backend().info().page_tokens;
  const int64_t page_bytes = offload().backend().GetLayerPageBytes(layer());
  int64_t page_count = 0;
  for (const int64_t key_count : stored_key_counts_) page_count += CeilDiv(key_count, page_tokens);

  using enum PagePool::AllocationError;
  const bool fits_on_device = page_count <= pool.device().GetMaxPageCount(page_bytes);
  auto [error, pages] =
      fits_on_device ? pool.ReleaseAndAllocate({}, std::vector(page_count, page_bytes), quota)
                     : PagePool::Allocation{kFull};
  if (error == kOverQuota)
    return EntryErrorList::FailAllEntries(1, Reason::kQuota, FormatOverQuotaMessage(quota));
  if (error == kFull) {
    return EntryErrorList::FailAllEntries(
        1, fits_on_device ? Reason::kCacheFull : Reason::kCanNeverFit,
        absl::StrFormat("k and v need %d pages of %d bytes while the call runs; the cache has %d "
                        "of %d bytes free",
                        page_count, page_bytes, pool.free_bytes(), pool.capacity()));
  }

  layout_.page_tokens = page_tokens;
  layout_.AddLayer(/*window=*/kMaxSequenceTokens, page_bytes);
  block_tables_.push_back({.pages = std::move(pages)});
  device_table_ = std::make_unique<DeviceBlockTable>(offload(), block_tables_, layout_);
  residency_request().AddTable(*device_table_, /*layer=*/0, {0, page_count * page_tokens});
  return absl::OkStatus();
}

absl::Status AttentionJob::BuildBatchEntries() {
  std::vector<BatchEntry> stored_rows;
  std::span<const PageAddress> remaining_pages = device_table_->MakeBatchEntry(/*layer=*/0).pages;
  for (int64_t row = 0; row < std::ssize(stored_key_counts_); ++row) {
    const int64_t key_count = stored_key_counts_[row];
    BatchEntry entry{.pages = remaining_pages.first(CeilDiv(key_count, layout_.page_tokens)),
                     .length = key_count};
    remaining_pages = remaining_pages.subspan(entry.pages.size());
    stored_rows.push_back(entry);
    entry.k = args_.k.GetRow(row).Tokens(0, key_count);
    entry.v = args_.v.GetRow(row).Tokens(0, key_count);
    splitter().AddEntry(entry);
  }
  // No entry may read a page that another entry of its batch writes, so the appends run first.
  splitter().EndBatch();
  const int64_t query_count = args_.q.first.shape.tokens;
  for (int64_t row = 0; row < args_.q.batch_size; ++row) {
    BatchEntry entry = stored_rows[row % stored_rows.size()];
    const StepOutput output = args_.output.SliceTokens(row * query_count, query_count);
    entry.q = args_.q.GetRow(row);
    entry.out = output.out;
    entry.lse = output.lse;
    entry.key_ranges = key_ranges_[row];
    if (!masks_.empty()) entry.mask = masks_[row % masks_.size()].view();
    AddCheckedEntry(entry);
  }
  return absl::OkStatus();
}

absl::Status AttentionJob::Finish(absl::Status status) {
  if (status.ok()) status = CheckScoreOverflow();
  residency_request().Release();
  device_table_.reset();
  for (const PageId page : block_tables_[0].pages) offload().pool().ReleaseReference(page);
  return status;
}

}  // namespace attnd
