// A job that only calls a function, for operations that need no sequence order and no device pages.
#pragma once

#include "absl/functional/function_ref.h"
#include "server/scheduler/job.h"

namespace attnd {

class FunctionJob final : public Job {
 public:
  // `function` runs on the executor, and must outlive the job.
  explicit FunctionJob(absl::FunctionRef<absl::Status()> function) : function_(function) {}

  absl::Status Start() override { return function_(); }

 private:
  absl::FunctionRef<absl::Status()> function_;
};

}  // namespace attnd
