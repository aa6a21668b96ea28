// Defines the Kernel entry points. This file, storage.cc and values.cc are compiled once for each
// instruction set, into the namespace that the macro ATTND_ISA names.
#include "kernels/cpu/kernel.h"

#include "kernels/cpu/isa/flash_loop.h"
#include "kernels/cpu/isa/storage.h"

namespace attnd::cpu::ATTND_ISA {
namespace {

void MergePartials(const PartialResults& destination, const PartialResults& source,
                   int64_t row_count) {
  MergeRows(destination, source, row_count);
}

void FinalizeAndStore(const PartialResults& row, SoftmaxStats sink, bool has_visible_keys,
                      int64_t dim, DataType out_type, std::byte* out) {
  FinalizeRow(row, sink, has_visible_keys);
  StoreValues(row.values, dim, out_type, out);
}

}  // namespace

extern const Kernel kKernel = {kQueryTileRows,    Append,         CopyToken,     SerializeTokens,
                               DeserializeTokens, FlashLoop::Run, MergePartials, FinalizeAndStore};

}  // namespace attnd::cpu::ATTND_ISA
