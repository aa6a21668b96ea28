// Calls a backend directly, under the worst conditions that its contract allows: pages are shuffled
// and filled with NaN, and outputs are surrounded by guard values.
#pragma once

#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "tests/support/backends.h"
#include "tests/support/tensors.h"

namespace attnd::test {

class Harness {
 public:
  struct Sequence {
    std::vector<PageAddress> pages;
    int64_t length = 0;
  };
  struct Entry {
    Sequence* sequence;
    std::optional<TensorView> q;
    std::optional<TensorView> k;
    std::optional<TensorView> v;
    std::optional<DataType> out_type;  // Overrides the batch's output type.
  };
  struct Result {
    Tensor out;
    std::vector<float> lse;
  };

  // Creates a backend whose pool has `page_count` pages, starting at `first_address`.
  Harness(const BackendChoice& choice, const LayerSpec& layer, BackendOptions options = {},
          int64_t page_count = 300, PageAddress first_address = 0);

  // Appends each entry's K and V to its sequence, then attends with its Q.
  std::vector<Result> RunBatch(const std::vector<Entry>& entries,
                               DataType out_type = DataType::kF32);
  Result RunStep(Sequence& sequence, TensorView q, TensorView k, TensorView v) {
    return RunBatch({{&sequence, q, k, v}})[0];
  }

  // The number of key reads that cascade attention saved in the last batch.
  int64_t saved_key_count() const { return saved_key_count_; }

  // Returns an unused page filled with NaN.
  PageAddress AllocatePage();
  int64_t page_bytes() const { return page_bytes_; }
  Backend& backend() { return *backend_; }

 private:
  LayerSpec layer_;
  std::unique_ptr<Backend> backend_;
  int64_t page_bytes_;
  std::vector<PageAddress> free_pages_;
  int64_t saved_key_count_ = 0;
};

// Returns the (backend, cache type) pairs to test. A long run has every pair. A software Vulkan
// device takes seconds to compile each shader, so a short run assigns each type to only one Vulkan
// configuration, and only two types to the reference backend.
std::vector<std::tuple<BackendChoice, DataType>> ListConformanceCases(
    std::span<const DataType> types);

// The fixture of tests that run for each backend and cache type.
class ConformanceTest : public testing::TestWithParam<std::tuple<BackendChoice, DataType>> {
 public:
  static std::string GetCaseName(const testing::TestParamInfo<ParamType>& test) {
    return std::get<0>(test.param).GetName() + "_" + GetTypeName(std::get<1>(test.param));
  }

 protected:
  // Matches outputs whose heads are constant, which every type stores exactly. fp8 has a larger
  // tolerance, because a kernel may round its scale to bf16 together with the probabilities.
  static auto Near(const std::vector<float>& expected) {
    return test::ElementsNear(expected, type() == DataType::kFp8 ? 8e-3F : 1e-3F);
  }
  static const BackendChoice& choice() { return std::get<0>(GetParam()); }
  static DataType type() { return std::get<1>(GetParam()); }
  static LayerSpec ResolveLayer(const Layer& layer = {.q_heads = 1, .kv_heads = 1, .qk_dim = 64}) {
    return ValueOrDie(LayerSpec::Resolve(layer, type()));
  }

  // Returns the seeds below `count` that this case runs, which is all of them in a long run. A
  // short run distributes them over the suite's `type_count` cache types, so each instruction set
  // still runs every seed. Vulkan and the reference backend run a third of them.
  static std::vector<int> SelectSeeds(int count, int type_count = std::size(kCacheTypes));
};

// The fixture of slow tests whose subject does not depend on the cache type. They run for each
// backend, with one float type and one quantized type.
class TwoTypesTest : public ConformanceTest {};

}  // namespace attnd::test
