// The job for stateless attention, where the call supplies all of Q, K and V.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "proto/api/service.h"
#include "server/engine/jobs/batched_job.h"
#include "server/engine/state/model_table.h"

namespace attnd {

// Appends K and V to temporary cache pages and attends to those, so that it uses the same kernels
// as a step. A row is one element of the call's batch.
class AttentionJob final : public BatchedJob {
 public:
  // `layer` must be the result of CheckAttentionShapes(args). The pages are charged to the quota
  // that `models` holds for `tenant`. All arguments must outlive the job.
  AttentionJob(const AttentionArgs& args, const LayerSpec& layer, const std::string& tenant,
               ModelTable& models, OffloadManager& offload)
      : BatchedJob({.queued_bytes = args.input_bytes() + args.output.out.bytes()}, layer, offload),
        args_(args),
        tenant_(tenant),
        models_(models) {}

  // Checks the values of K and V, and computes the key ranges and packed masks. Call it before the
  // job is queued; it reads no shared state, so it runs on the caller's thread.
  absl::Status Prepare();
  absl::Status Start() override;
  absl::Status Finish(absl::Status status) override;

 private:
  absl::Status CheckRowMagnitudes(const char* name, const BatchedTensorView& tensor,
                                  bool is_read_as_v) const;
  absl::Status BuildBatchEntries() override;

  const AttentionArgs& args_;
  const std::string& tenant_;
  ModelTable& models_;
  // The number of keys to store for each row. There is one element if all rows share K and V.
  std::vector<int64_t> stored_key_counts_;
  std::vector<std::vector<QueryKeyRange>> key_ranges_;  // Indexed by row and query.
  std::vector<KeyMask> masks_;
  CacheLayout layout_{.quota = nullptr};
  std::vector<BlockTable> block_tables_;  // A single table, with the rows' pages in order.
  std::unique_ptr<DeviceBlockTable> device_table_;
};

}  // namespace attnd
