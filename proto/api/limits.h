// The limits on requests. A request that exceeds one is rejected before any work is done.
#pragma once

#include <cstdint>

namespace attnd {

inline constexpr int64_t kMaxMessageBytes = 256 << 20;  // One request, or one step's output.
inline constexpr int64_t kMaxStepEntries = 1 << 17;     // Sequences in one step.
inline constexpr int64_t kMaxCallEntries = 4096;        // Sequences in any other call.
inline constexpr int64_t kMaxModels = 1024;
inline constexpr int64_t kMaxLayers = 512;
inline constexpr int64_t kMaxSequences = 1 << 18;
inline constexpr int64_t kMaxTreeNodes = 1024;
inline constexpr int64_t kMaxBlockPools = 1024;
inline constexpr int64_t kMaxPoolBlocks = 1 << 22;  // Blocks in one block pool.
inline constexpr int64_t kMaxBlockTokens = 1 << 16;
inline constexpr int64_t kMaxPlanPages = 1 << 21;  // Block IDs in one plan × pages per block.
inline constexpr int64_t kMaxCopiedSlots = 4096;
// Bounds the queries that need their own key range in memory: the tokens of a step's entries that
// have a non-default TokenLayout, or tokens × heads of a stateless call.
inline constexpr int64_t kMaxCustomPatternQueries = 1 << 23;
inline constexpr int64_t kMaxNameBytes = 256;
inline constexpr int64_t kMaxRequestIdBytes = 64;
// Repeating the request ID of a call that creates sequences or a block pool returns its handles, so
// the ID must be too long to collide by chance.
inline constexpr int64_t kMinSecretRequestIdBytes = 16;
inline constexpr int64_t kMaxTokenIds = 1 << 22;  // Token IDs registered for one sequence.
inline constexpr int64_t kMaxSerializedKvBytes = 64
                                                 << 20;  // Serialized KV in one export or import.

}  // namespace attnd
