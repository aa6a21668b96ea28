// Sets up a workload's model and sequences through a client, and times its step.
#pragma once

#include <chrono>
#include <vector>

#include "attnd/client.h"
#include "client/cli/bench/workload.h"
#include "client/cli/bench/workload_tensors.h"

namespace attnd {

// `values` must not be empty. For an even count, returns the greater of the two middle values.
double ComputeMedian(std::vector<double> values);

// The time and the work of one step. Each time is a median over `step_count` steps.
struct StepMeasurement {
  double step_seconds = 0;      // The latency at the client.
  double kernel_seconds = 0;    // The kernel time that the server reports.
  double overhead_seconds = 0;  // The latency minus the kernel time.
  double total_bytes = 0;       // The minimum memory traffic: the tensors and the KV cache.
  double tensor_bytes = 0;      // The size of the input and output tensors.
  double flops = 0;             // Counts only the query-key pairs that are not masked.
  int64_t step_count = 0;
};

// Repeats a workload's step. Steps cycle through several copies of the tensors and sequences, so
// that they read from memory rather than from the CPU's caches. Not thread-safe.
class WorkloadRunner {
 public:
  // Creates a model and fills its sequences, with their pages at random locations in the pool.
  // The caller must call DeleteModel when it has finished.
  static absl::StatusOr<WorkloadRunner> Create(const Client& client, const Workload& workload);

  // Sends later steps through `client`, which must be connected to the same server. The sequences
  // keep their pages.
  absl::Status SwitchClient(const Client& client);

  int64_t copy_count() const { return std::ssize(copies_); }
  // Runs the step on the next copy.
  absl::StatusOr<StepTimes> RunStep();
  // Truncates the sequences that RunStep last used to their initial lengths, if each has grown by
  // more than `max_added_tokens`.
  absl::Status RollBackSteps(int64_t max_added_tokens = 0);
  // Runs and rolls back the step for about `duration`, and at least three times.
  absl::StatusOr<StepMeasurement> MeasureSteps(std::chrono::duration<double> duration);
  // Releases the sequences and deletes the model. No step can run afterwards.
  absl::Status DeleteModel();

 private:
  struct DataCopy {
    std::vector<Sequence> sequences;
    WorkloadTensors tensors;
    int64_t added_tokens = 0;  // Per sequence, since the last rollback.
  };

  WorkloadRunner(Client client, Workload workload, LayerSpec layer, Model model)
      : client_(std::move(client)),
        workload_(std::move(workload)),
        layer_(std::move(layer)),
        model_(std::move(model)) {}

  absl::Status CreateCopies();
  absl::Status CreateSequences();
  // Returns new tensors with the same values as the first copy's.
  absl::StatusOr<WorkloadTensors> CloneTensors() const;
  absl::StatusOr<StepTimes> RunStatelessCall(const WorkloadTensors& tensors) const;
  // Counts the cached tokens that a step reads or writes. A shared prefix counts once.
  int64_t CountAccessedTokens() const;

  Client client_;
  Workload workload_;
  LayerSpec layer_;
  Model model_;
  std::vector<DataCopy> copies_;
  std::vector<Sequence> idle_sequences_;
  size_t step_count_ = 0;
};

}  // namespace attnd
