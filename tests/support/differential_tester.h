// Differential testing: makes the same random calls on two clients, and compares their results.
#pragma once

#include <array>
#include <functional>
#include <random>
#include <vector>

#include "attnd/client.h"

namespace attnd::test {

// The subject is the client under test, such as a cluster or a server that offloads pages. The
// baseline is a client of one ordinary engine. Any difference fails the current test.
class DifferentialTester {
 public:
  struct Options {
    int64_t max_sequence_count = 6;
    int64_t max_batch_size = 3;
    int64_t max_sequence_length = 300;  // A sequence is released once it is longer than this.
    // If set, this is called with one of the subject's sequences at random times between forward
    // passes. It must preserve the sequence's contents.
    std::function<void(Sequence&)> perturb_sequence;
  };

  // Returns an f32 model with random attention variants. Layer 0 has full attention, layer 1 has a
  // sliding window, and layer 2 reads the KV cache of one of them.
  static ModelSpec MakeRandomModel(std::mt19937& random);

  // Creates `model`, which must have the layers of a MakeRandomModel result, on both clients.
  // `random` must outlive the tester.
  DifferentialTester(const Client& subject, const Client& baseline, const ModelSpec& model,
                     std::mt19937& random, Options options);
  // Makes `call_count` random calls, and stops at the first failure.
  void RunRandomCalls(int call_count);

 private:
  // The same logical sequence on both clients.
  struct SequencePair {
    std::vector<Sequence> sequences;  // Indexed like clients_.
    std::vector<uint32_t> ids;        // The token IDs, which determine K and V.
  };
  // One sequence's part of a forward pass.
  struct PassEntry {
    SequencePair* pair;
    std::vector<uint32_t> ids;  // The pair's token IDs, followed by those of the new tokens.
    TokenLayout layout;
  };

  // Opens a pair with a random-length prefix of one of three prompts, so that cache hits are
  // common. Each sequence then appends the tokens that its own prefix cache did not supply.
  void OpenPair();
  // Runs all layers for a random batch. Some steps are first sent with a NaN in K, and must fail.
  void RunForwardPass();
  // Runs queries without K and V on layer 0. They are either the last positions, of which there may
  // be more than the sequence has tokens, or random positions.
  void RunQueryOnlyStep(SequencePair& pair);
  void TruncatePair(SequencePair& pair);
  void RunStatelessAttention();
  // Returns a speculation tree, one bidirectional span, or the default causal pattern.
  TokenLayout MakeRandomLayout(int64_t token_count);
  // Keeps a random path if the entry is a tree, and registers the new token IDs. These are random,
  // so no other prefix has them.
  void CommitTokens(const PassEntry& entry);
  // Appends `values_per_token` Gaussian values to `values` for each token from `first_position` on.
  // As in a real model, a token's values depend only on `tensor_seed` and the IDs up to its own.
  static void GenerateKv(const std::vector<uint32_t>& ids, size_t first_position,
                         int64_t tensor_seed, int64_t values_per_token, std::vector<float>& values);
  // Runs the step with the same random Q on both clients, and compares the outputs and LSEs. With
  // `should_fail`, both must instead reject the last non-empty entry for a non-finite value.
  void RunAndCompareStep(StepArgs args, const std::vector<SequencePair*>& pairs,
                         bool should_fail = false);

  const std::array<Client, 2> clients_;  // The subject, then the baseline.
  const std::array<Model, 2> models_;
  const std::vector<Layer> layers_;
  std::mt19937& random_;
  const Options options_;
  std::vector<SequencePair> pairs_;
};

}  // namespace attnd::test
