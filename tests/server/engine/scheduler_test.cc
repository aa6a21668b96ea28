// Tests the scheduler's batching, micro-batching, preemption and cancellation, on a backend that
// blocks each batch until the test allows it to run.
#include <atomic>
#include <future>
#include <semaphore>

#include "tests/support/mean_model.h"
#include "tests/support/wrapped_backend.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;
using OutputFuture = std::future<absl::StatusOr<std::vector<float>>>;

// This is about the cost of a 100-token prefill of the mean model.
constexpr double kMicroBatchCost = 3e6;

// Records each batch, releases `batch_submitted`, and waits for `batch_allowed` before running it.
class GatedBackend final : public WrappedBackend {
 public:
  GatedBackend() : WrappedBackend(MakeSmallBackend()) {}

  const BackendInfo& info() const override { return info_; }

  // By default a batch completes on another thread, as on a GPU, and cannot be preempted.
  void Submit(const Batch& batch, Completion done) override {
    std::vector<int64_t>& token_counts = batches.emplace_back();
    for (const BatchEntry& entry : batch.entries) token_counts.push_back(entry.q.shape.tokens);
    if (is_preemptible) {
      batch_submitted.release();
      batch_allowed.acquire();
      inner_->Submit(batch, done);
      return;
    }
    device_thread_ = std::jthread([this, &batch, done] {
      batch_submitted.release();
      batch_allowed.acquire();
      if (is_device_lost) return done(absl::DataLossError("the device is lost"));
      inner_->Submit({batch.layer, batch.entries}, done);
    });
  }

  std::counting_semaphore<> batch_submitted{0};
  std::counting_semaphore<> batch_allowed{0};
  std::atomic<bool> is_device_lost = false;
  // If set, batches run on the caller's thread and can be preempted, as on the CPU backend.
  bool is_preemptible = false;
  // The token count of each entry of each submitted batch.
  std::vector<std::vector<int64_t>> batches;

 private:
  BackendInfo info_ = [this] {
    BackendInfo info = inner_->info();
    info.micro_batch_cost = kMicroBatchCost;
    return info;
  }();
  std::jthread device_thread_;
};

class SchedulerTest : public testing::Test {
 protected:
  // Starts a step on another thread, and returns once it is queued or complete. Each token's V
  // value is its position.
  OutputFuture StartStep(const Sequence& sequence, int64_t position, int64_t token_count,
                         const CallContext& context = {}) {
    const int64_t initial_job_count = server_.engine->queued_job_count();
    OutputFuture result =
        std::async(std::launch::async,
                   [=, this, handle = sequence.handle()]() -> absl::StatusOr<std::vector<float>> {
                     MeanTensors tensors(MakeConsecutiveValues(position, token_count));
                     const Step step =
                         tensors.ToStep({{handle, position, 1, token_count, token_count}}, 0, "id");
                     const auto report =
                         server_.engine->RunStep(step, context, [&](Shape) { return step.output; });
                     if (!report.ok()) return report.status();
                     return GetRowValues(tensors.out);
                   });
    while (server_.engine->queued_job_count() == initial_job_count &&
           result.wait_for(std::chrono::microseconds(50)) != std::future_status::ready) {
    }
    return result;
  }

  // Starts a step at position 0, and returns once the backend has blocked its first batch.
  OutputFuture StartBlockedStep(const Sequence& sequence, int64_t token_count,
                                const CallContext& context = {}) {
    OutputFuture result = StartStep(sequence, 0, token_count, context);
    backend_->batch_submitted.acquire();
    return result;
  }

  void AllowAllBatches() { backend_->batch_allowed.release(1000); }

  std::atomic<int> clock_seconds_ = 0;
  GatedBackend* backend_ = new GatedBackend;
  MeanServer server_{
      MakeMeanModel(),
      std::unique_ptr<Backend>(backend_),
      {.lease = std::chrono::hours(1), .scheduler = {.queue_bytes = 450 << 10}, .now = [this] {
         return Clock::time_point(std::chrono::seconds(clock_seconds_));
       }}};
  Sequence a_ = server_.OpenSequence();
  Sequence b_ = server_.OpenSequence();
  Sequence c_ = server_.OpenSequence();
};

TEST_F(SchedulerTest, QueuedStepsAreBatchedInPerSequenceOrder) {
  OutputFuture first = StartBlockedStep(a_, 1);
  OutputFuture results[] = {StartStep(b_, 0, 2), StartStep(b_, 2, 1), StartStep(c_, 0, 3)};
  AllowAllBatches();
  EXPECT_THAT(ValueOrDie(first.get()), ElementsNear({0}));
  EXPECT_THAT(ValueOrDie(results[0].get()), ElementsNear({0, 0.5}));
  EXPECT_THAT(ValueOrDie(results[1].get()), ElementsNear({1}));
  EXPECT_THAT(ValueOrDie(results[2].get()), ElementsNear({0, 0.5, 1}));
  EXPECT_THAT(backend_->batches, ElementsAre(ElementsAre(1), ElementsAre(2, 3), ElementsAre(1)));
}

TEST_F(SchedulerTest, DecodesAlternateWithPrefillMicroBatches) {
  OutputFuture prefill = StartBlockedStep(a_, 400);
  OutputFuture decodes[] = {StartStep(b_, 0, 1), StartStep(b_, 1, 1)};
  AllowAllBatches();
  const std::vector<float> out = ValueOrDie(prefill.get());
  for (size_t token = 0; token < out.size(); ++token)
    ASSERT_FLOAT_EQ(out[token], static_cast<float>(token) / 2);
  for (OutputFuture& decode : decodes) ValueOrDie(decode.get());
  ASSERT_GT(backend_->batches.size(), 5);
  for (const int batch : {0, 2, 4}) EXPECT_GT(backend_->batches[batch][0], 1);
  for (const int batch : {1, 3}) EXPECT_THAT(backend_->batches[batch], ElementsAre(1));
}

TEST_F(SchedulerTest, DecodePreemptsPrefillWithoutChangingItsOutput) {
  backend_->is_preemptible = true;
  AllowAllBatches();
  const std::vector<float> unpreempted_output = ValueOrDie(StartStep(c_, 0, 100).get());
  // Reset both semaphores to 0, so that batches block again.
  while (backend_->batch_allowed.try_acquire() || backend_->batch_submitted.try_acquire()) {
  }
  OutputFuture prefill = StartBlockedStep(a_, 100);
  OutputFuture dependent = StartStep(a_, 100, 1);
  OutputFuture decode = StartStep(b_, 0, 1);
  backend_->batch_allowed.release();
  backend_->batch_submitted.acquire();
  EXPECT_THAT(backend_->batches, ElementsAre(ElementsAre(100), ElementsAre(100), ElementsAre(1)));
  EXPECT_EQ(server_.engine->queued_job_count(), 3)
      << "the prefill completed before the decode started";
  AllowAllBatches();
  EXPECT_THAT(ValueOrDie(decode.get()), ElementsNear({0}));
  EXPECT_EQ(ValueOrDie(prefill.get()), unpreempted_output);
  EXPECT_THAT(ValueOrDie(dependent.get()), ElementsNear({50}));
}

TEST_F(SchedulerTest, NewLongJobsDoNotStarveStartedJob) {
  OutputFuture started = StartBlockedStep(a_, 300);
  OutputFuture first = StartStep(b_, 0, 60);
  backend_->batch_allowed.release();
  backend_->batch_submitted.acquire();
  OutputFuture second = StartStep(c_, 0, 61);
  AllowAllBatches();
  for (OutputFuture* result : {&started, &first, &second}) ValueOrDie(result->get());
  EXPECT_THAT(backend_->batches[1], ElementsAre(60));
  EXPECT_THAT(backend_->batches[3], ElementsAre(61));
}

TEST_F(SchedulerTest, FullQueueRejectsImmediatelyAndRecovers) {
  OutputFuture running = StartBlockedStep(a_, 400);
  EXPECT_EQ(GetErrorReasons(StartStep(b_, 0, 100).get().status()), std::vector{Reason::kQueueFull});
  AllowAllBatches();
  ValueOrDie(running.get());
  EXPECT_TRUE(StartStep(b_, 0, 100).get().ok());
}

TEST_F(SchedulerTest, ExpiredStepIsSkippedAndAbortsDependentSteps) {
  OutputFuture running = StartBlockedStep(a_, 1);
  OutputFuture expired = StartStep(b_, 0, 1, {.deadline = Clock::now()});
  OutputFuture dependent = StartStep(b_, 1, 1);
  OutputFuture unrelated = StartStep(c_, 0, 1);
  AllowAllBatches();
  ValueOrDie(running.get());
  EXPECT_TRUE(FailsWith(expired.get(), kDeadlineExceeded));
  EXPECT_TRUE(FailsWith(dependent.get(), kAborted));
  EXPECT_TRUE(unrelated.get().ok());
  EXPECT_THAT(GetSequenceInfo(*server_.engine, b_.handle()).lengths, ElementsAre(0));
}

TEST_F(SchedulerTest, FailedStepOfOtherTenantAbortsNothing) {
  const CallContext other_tenant{.tenant = {"other"}};
  ValueOrDie(server_.engine->Call(ModelCall{ModelCall::Operation::kCreate, {MakeMeanModel()}},
                                  other_tenant));
  OutputFuture running = StartBlockedStep(a_, 1);
  OutputFuture other_tenant_step = StartStep(b_, 0, 1, other_tenant);
  OutputFuture owner_step = StartStep(b_, 0, 2);
  OutputFuture next_owner_step = StartStep(b_, 2, 1);
  AllowAllBatches();
  ValueOrDie(running.get());
  EXPECT_TRUE(FailsWith(other_tenant_step.get(), kNotFound));
  ValueOrDie(owner_step.get());
  EXPECT_THAT(ValueOrDie(next_owner_step.get()), ElementsNear({1}));
}

TEST_F(SchedulerTest, CancelledPrefillStopsAndFreesItsPages) {
  std::atomic<bool> is_cancelled = false;
  OutputFuture prefill =
      StartBlockedStep(a_, 400, {.is_cancelled = [&] { return is_cancelled.load(); }});
  is_cancelled = true;
  AllowAllBatches();
  EXPECT_TRUE(FailsWith(prefill.get(), kCancelled));
  EXPECT_EQ(backend_->batches.size(), 1);
  EXPECT_EQ(server_.CountUsedPages(), 0);
  EXPECT_THAT(ValueOrDie(RunPrefill(server_.model, {&a_}, {5})), ElementsNear({5}));
}

TEST_F(SchedulerTest, RetryQueuedAfterCancelledOriginalSucceeds) {
  std::atomic<bool> is_cancelled = false;
  OutputFuture original =
      StartBlockedStep(a_, 200, {.is_cancelled = [&] { return is_cancelled.load(); }});
  OutputFuture retry = StartStep(a_, 0, 200);
  is_cancelled = true;
  AllowAllBatches();
  EXPECT_TRUE(FailsWith(original.get(), kCancelled));
  EXPECT_FLOAT_EQ(ValueOrDie(retry.get()).back(), 99.5);
}

TEST_F(SchedulerTest, DeviceErrorFailsStep) {
  backend_->is_device_lost = true;
  AllowAllBatches();
  EXPECT_TRUE(FailsWith(StartStep(a_, 0, 1).get(), kDataLoss));
  EXPECT_THAT(GetSequenceInfo(*server_.engine, a_.handle()).lengths, ElementsAre(0));
}

TEST_F(SchedulerTest, ConcurrentReleaseCancelAndExpiryFreeEachPageOnce) {
  std::atomic<bool> is_cancelled = false;
  // Advance the clock to 4,000 s, so that the next ExpireLeases call expires the idle sequences.
  for (clock_seconds_ = 0; clock_seconds_ <= 3200; clock_seconds_ += 800)
    server_.engine->ExpireLeases();
  OutputFuture prefill =
      StartBlockedStep(a_, 400, {.is_cancelled = [&] { return is_cancelled.load(); }});
  std::jthread threads[] = {std::jthread([&] { server_.engine->ExpireLeases(); }),
                            std::jthread([&] { EXPECT_TRUE(a_.Release().ok()); })};
  while (server_.engine->queued_job_count() < 3) std::this_thread::yield();
  is_cancelled = true;
  AllowAllBatches();
  EXPECT_TRUE(FailsWith(prefill.get(), kCancelled));
  for (std::jthread& thread : threads) thread.join();
  const ServerInfo info = ValueOrDie(server_.client.GetInfo());
  EXPECT_EQ(info.sequences, 0);
  EXPECT_EQ(info.free_bytes, info.cache_bytes);
}

TEST(Scheduler, ConcurrentThreadsGetCorrectOutputs) {
  const MeanServer server(MakeMeanModel({MakeMeanLayer(9)}), MakeSmallBackend({"cpu"}, 4 << 20));
  std::vector<std::jthread> threads(8);
  for (int seed = 0; seed < std::ssize(threads); ++seed) {
    threads[seed] = std::jthread([&, seed] {
      std::mt19937 random(seed);
      Sequence sequence = server.OpenSequence();
      const int64_t first_value = int64_t{10'000} * seed;
      for (int64_t length = 0; length < 3000;) {
        const int64_t token_count = DrawInteger(random, 9, 30);
        const float last_output =
            ValueOrDie(RunPrefill(server.model, {&sequence},
                                  MakeConsecutiveValues(first_value + length, token_count)))
                .back();
        length += token_count;
        // The output is the mean of the last 9 values.
        ASSERT_NEAR(last_output, first_value + length - 5, 0.1);
        if (token_count % 3 == 0) sequence = ValueOrDie(sequence.Fork());
      }
    });
  }
  threads.clear();
  EXPECT_EQ(server.CountUsedPages(), 0);
}

}  // namespace
}  // namespace attnd::test
