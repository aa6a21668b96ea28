// Tests cascade attention: batches whose entries have pages in common.
#include <deque>

#include "tests/conformance/comparison.h"
#include "tests/conformance/harness.h"
#include "tests/conformance/random_layers.h"

namespace attnd::test {
namespace {

// A tree of forked sequences, some of which form a batch.
class ForkTree {
 public:
  struct Node {
    Harness::Sequence sequence;
    std::vector<float> k;
    std::vector<float> v;
    Tensor q = MakeFilledTensor(0, 0);
    // The number of trailing tokens of `k` and `v` that the next step appends.
    int64_t append_count = 0;
  };

  ForkTree(const BackendChoice& choice, const LayerSpec& layer, const BackendOptions& options,
           std::mt19937& random)
      : choice_(choice), layer_(layer), random_(random), harness_(choice, layer, options) {}

  // Adds a child of `parent`; pass {} for a root. Pages are not copied, so a child may append
  // tokens only if its parent ends at a page boundary.
  Node& AddFork(const Node& parent, int64_t new_token_count) {
    Node& child = nodes_.emplace_back(Node{parent.sequence, parent.k, parent.v});
    ExtendKv(child, new_token_count);
    harness_.RunBatch({MakeHarnessEntry(child)});
    child.append_count = 0;
    return child;
  }

  // Gives `node` `token_count` random queries, and as many new keys if `should_append` is set.
  void AddToBatch(Node& node, int64_t token_count, DataType q_type, bool should_append) {
    if (should_append) ExtendKv(node, token_count);
    node.q = MakeRandomTensor(q_type, {token_count, layer_.q_heads, layer_.qk_dim}, random_);
    batch_nodes.push_back(&node);
  }

  // Runs `nodes` as one batch. A repeated call overwrites the same slots, so it is idempotent.
  std::vector<Harness::Result> RunStep(std::span<Node* const> nodes,
                                       std::span<const DataType> out_types = {}) {
    std::vector<Harness::Entry> entries;
    for (Node* node : nodes) {
      Harness::Entry entry = MakeHarnessEntry(*node);
      entry.q = node->q;
      if (!out_types.empty()) entry.out_type = out_types[entries.size() % out_types.size()];
      entries.push_back(entry);
    }
    return harness_.RunBatch(entries);
  }

  void CompareWithReference(const std::vector<Harness::Result>& results) const {
    ReferenceComparison comparison(layer_);
    for (size_t i = 0; i < batch_nodes.size(); ++i) {
      const Node& node = *batch_nodes[i];
      comparison.AddRows(results[i].out, results[i].lse,
                         {choice_, layer_, node.q, GetKeys(node), GetValues(node)});
    }
    comparison.ExpectWithinBounds();
  }

  // Always true for the reference backend, which does not implement cascade attention.
  bool DidLastStepUseCascade() const {
    return harness_.saved_key_count() > 0 || choice_.backend == "reference";
  }

  std::vector<Node*> batch_nodes;

 private:
  void ExtendKv(Node& node, int64_t token_count) {
    for (auto [values, dim] : {std::pair{&node.k, layer_.qk_dim}, {&node.v, layer_.v_dim}}) {
      AppendAll(*values, ToFloats(MakeRandomTensor(DataType::kF32,
                                                   {token_count, layer_.kv_heads, dim}, random_)));
    }
    node.append_count = token_count;
  }

  TensorView MakeView(const std::vector<float>& values, int64_t dim) const {
    return TensorView::Dense(values.data(), DataType::kF32,
                             {std::ssize(values) / layer_.kv_heads / dim, layer_.kv_heads, dim});
  }
  TensorView GetKeys(const Node& node) const { return MakeView(node.k, layer_.qk_dim); }
  TensorView GetValues(const Node& node) const { return MakeView(node.v, layer_.v_dim); }

  Harness::Entry MakeHarnessEntry(Node& node) const {
    const int64_t first = node.sequence.length = GetKeys(node).shape.tokens - node.append_count;
    return {&node.sequence, std::nullopt, GetKeys(node).Tokens(first, node.append_count),
            GetValues(node).Tokens(first, node.append_count)};
  }

  const BackendChoice& choice_;
  const LayerSpec layer_;
  std::mt19937& random_;
  Harness harness_;
  std::deque<Node> nodes_;
};

bool IsBitwiseEqual(const Harness::Result& a, const Harness::Result& b) {
  return ToFloats(a.out) == ToFloats(b.out) && a.lse == b.lse;
}

// Builds a shuffled batch with three levels of common prefixes, one unrelated sequence, and two
// sequences that read a common partly filled page without appending.
void AddRandomTree(ForkTree& tree, std::mt19937& random) {
  const auto add_to_batch = [&](ForkTree::Node& node, bool should_append) {
    tree.AddToBatch(node, DrawInteger(random, 1, 4),
                    DrawChoice(random, {DataType::kF32, DataType::kF16, DataType::kBf16}),
                    should_append);
  };
  ForkTree::Node* parent = &tree.AddFork({}, 128);
  for (int level = 0; level < 3; ++level) {
    for (int64_t forks_left = DrawInteger(random, 2, 3); forks_left > 0; --forks_left) {
      add_to_batch(tree.AddFork(*parent, DrawChoice(random, {0, 5, 63, 100})), true);
    }
    parent = &tree.AddFork(*parent, 64);
  }
  add_to_batch(tree.AddFork({}, 150), true);
  const ForkTree::Node& partial_page_parent = tree.AddFork(*parent, 21);
  for (int i = 0; i < 2; ++i) add_to_batch(tree.AddFork(partial_page_parent, 0), false);
  std::ranges::shuffle(tree.batch_nodes, random);
}

TEST_P(ConformanceTest, CascadeOverRandomPrefixTreesMatchesReference) {
  for (const int seed : SelectSeeds(3)) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed * 10 + static_cast<int>(type()));
    Layer layer{.kv_heads = DrawChoice(random, {1, 3}), .qk_dim = DrawChoice(random, {40, 64})};
    layer.q_heads = layer.kv_heads * (layer.kv_heads == 1 ? DrawChoice(random, {7, 8}) : seed + 2);
    AddRandomVariants(layer, random);
    AddRandomStorage(layer, random);
    layer.chunk = seed == 2 ? std::optional(200) : std::nullopt;
    if (seed == 1) layer.window = DrawInteger(random, 150, 250);
    ForkTree tree(choice(), ResolveLayer(layer),
                  {.page_tokens = DrawChoice(random, {16, 64}),
                   .thread_count = DrawChoice(random, {1, 3}),
                   .forced_split_count = DrawChoice(random, {0, 0, 3}),
                   .force_cascade = true},
                  random);
    AddRandomTree(tree, random);
    tree.CompareWithReference(tree.RunStep(tree.batch_nodes));
    EXPECT_TRUE(tree.DidLastStepUseCascade());
  }
}

// Uses the default cascade thresholds, with more rows than one tile holds.
TEST_P(TwoTypesTest, CascadeOverLongPrefixMatchesReference) {
  std::mt19937 random(1);
  ForkTree tree(choice(), ResolveLayer({.q_heads = 5, .kv_heads = 1, .qk_dim = 64}),
                {.thread_count = 3}, random);
  const ForkTree::Node& root = tree.AddFork({}, 1344);
  for (int i = 0; i < 40; ++i) tree.AddToBatch(tree.AddFork(root, i % 3), 1, DataType::kF32, true);
  std::vector<Harness::Result> results = tree.RunStep(tree.batch_nodes);
  EXPECT_TRUE(tree.DidLastStepUseCascade());
  // The reference is slow, so compare only every third entry, which includes the last.
  for (size_t i = 1; i < 14; ++i) {
    tree.batch_nodes[i] = tree.batch_nodes[3 * i];
    results[i] = results[3 * i];
  }
  tree.batch_nodes.resize(14);
  tree.CompareWithReference(results);
}

TEST_P(ConformanceTest, CascadeKeepsOutputTypeAndNanPerEntry) {
  std::mt19937 random(2);
  ForkTree tree(choice(), ResolveLayer({.q_heads = 2, .kv_heads = 2, .qk_dim = 64}),
                {.force_cascade = true}, random);
  AddRandomTree(tree, random);
  const std::vector<Harness::Result> baseline = tree.RunStep(tree.batch_nodes);
  ASSERT_TRUE(tree.DidLastStepUseCascade());

  const std::vector<Harness::Result> mixed_type_results =
      tree.RunStep(tree.batch_nodes, kFloatTypes);
  for (size_t i = 0; i < baseline.size(); ++i) {
    const DataType out_type = kFloatTypes[i % std::size(kFloatTypes)];
    EXPECT_TRUE(IsBitwiseEqual(mixed_type_results[i],
                               {RoundToType(out_type, baseline[i].out), baseline[i].lse}))
        << i;
  }

  for (size_t i = 0; i < baseline.size(); i += 3) {
    Tensor& q = tree.batch_nodes[i]->q;
    q = MakeFilledTensor(q.view().shape.tokens, NAN, 2);
  }
  const std::vector<Harness::Result> nan_results = tree.RunStep(tree.batch_nodes);
  for (size_t i = 0; i < baseline.size(); ++i) {
    EXPECT_TRUE(i % 3 == 0 ? std::isnan(ToFloats(nan_results[i].out)[0])
                           : IsBitwiseEqual(nan_results[i], baseline[i]))
        << i;
  }
}

TEST_P(ConformanceTest, CascadePreservesBatchInvariantOutputBitwise) {
  for (const bool is_windowed : {false, true}) {
    std::mt19937 random(3);
    Layer layer{.q_heads = 4, .kv_heads = 2, .qk_dim = 32};
    if (is_windowed) layer.window = 2500;
    ForkTree tree(choice(), ResolveLayer(layer),
                  {.thread_count = 3, .batch_invariant = true, .force_cascade = true}, random);
    // Neither prefix ends at a segment boundary, and one sequence's suffix covers several segments.
    const ForkTree::Node& root = tree.AddFork({}, 2112);
    const ForkTree::Node& branch = tree.AddFork(root, 1088);
    for (const int64_t suffix_length : {0, 70, 1000}) {
      tree.AddToBatch(tree.AddFork(root, suffix_length), 1, DataType::kF32, true);
      tree.AddToBatch(tree.AddFork(branch, suffix_length / 10), 2, DataType::kF32, true);
    }
    const std::vector<Harness::Result> batched = tree.RunStep(tree.batch_nodes);
    ASSERT_TRUE(tree.DidLastStepUseCascade());
    for (size_t i = 0; i < batched.size(); ++i) {
      EXPECT_TRUE(IsBitwiseEqual(batched[i], tree.RunStep({&tree.batch_nodes[i], 1})[0])) << i;
    }
  }
}

}  // namespace
}  // namespace attnd::test
