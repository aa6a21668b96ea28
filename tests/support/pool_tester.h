// Runs random forward passes on a block pool, and compares them with the f64 reference on a plain
// array of slots.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "tests/support/raw_block_pool.h"

namespace attnd::test {

// The model has three layers like `layer`. The second reads the first's cache through a narrower
// window. The third is in a group of its own, whose blocks have two pages.
class PoolTester {
 public:
  static constexpr int64_t kBlockCount = 64;
  static constexpr int64_t kMaxPlanBlocks = 40;  // No plan or copy uses more blocks than this.

  // `service` must have pages of kPageTokens. Steps are split into requests of `chunk_bytes`.
  PoolTester(Service& service, const Layer& layer, DataType type, uint32_t seed,
             int64_t chunk_bytes = INT64_MAX);

  // Runs passes whose rows have shuffled, shared and overwritten blocks, with slot copies between
  // them, and checks each layer's error bound.
  void RunRandomPasses(int pass_count);

 private:
  struct LayerState {
    LayerSpec spec;
    std::vector<float> keys;  // [slots, kv_heads, qk_dim]
    std::vector<float> values;
    std::vector<float> outputs;  // The outputs of all passes so far.
    std::vector<double> expected_outputs;
  };

  int32_t DrawBlock(int64_t group);
  std::vector<PoolRow> DrawRows(int64_t group);
  // Models the first use of a block by `group`, which zeroes it.
  void AssignBlock(int64_t block, int64_t group);
  void RunPass(const std::vector<PoolRow>& rows, int64_t group, bool has_queries);
  void RunLayer(const std::vector<PoolRow>& rows, const PoolStep& plan, int64_t layer,
                bool has_queries);
  void AddExpectedOutputs(const PoolRow& row, int64_t layer, const TensorView& q);
  void CopyRandomSlots(int64_t group);

  std::mt19937 random_;
  const int64_t chunk_bytes_;
  std::vector<LayerState> layers_;
  RawBlockPool pool_;
  std::vector<int64_t> block_groups_ = std::vector<int64_t>(kBlockCount, -1);
};

}  // namespace attnd::test
