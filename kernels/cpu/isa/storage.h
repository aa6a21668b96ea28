// The Kernel entry points that write and read pages outside the attention loop.
#pragma once

#include "kernels/cpu/kernel.h"

namespace attnd::cpu::ATTND_ISA {

// Converts or quantises K and V to the cache type, and stores them in their pages.
void Append(const AppendTask& task);
// Copies one token, in every KV head. The slot `destination` must have been written before.
void CopyToken(const LayerPages& pages, int64_t source, int64_t destination);
// These convert the first `token_count` tokens of a page to and from the format of
// kernels/core/kv_serialization.h.
void SerializeTokens(const LayerPages& page, int64_t token_count, std::byte* serialized);
void DeserializeTokens(const std::byte* serialized, int64_t token_count, const LayerPages& page);

}  // namespace attnd::cpu::ATTND_ISA
