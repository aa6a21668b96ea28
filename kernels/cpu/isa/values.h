// The softmax and P·V stages of the attention loop.
#pragma once

#include "kernels/cpu/isa/query_tile.h"

namespace attnd::cpu::ATTND_ISA {

// Turns the query tile's scores into probabilities P, and computes result = result × rescale + P·V.
// `row_count` is from 1 to kQueryTileRows.
void AccumulateValues(QueryTile& query_tile, int64_t row_count);

// Completes a row's partial result after the last key block. It sums `lane_sums` into the softmax
// denominator and the int4 zero-point terms, and inverts the rotation if V is read from quantised
// K.
void CompletePartialRow(const QueryTile& query_tile, const float* lane_sums,
                        const PartialResults& row);

}  // namespace attnd::cpu::ATTND_ISA
