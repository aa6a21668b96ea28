// A software model of the AMX instructions, written from Intel's documentation, so that the AMX
// kernels can be tested on processors without AMX. It has the interface of
// kernels/cpu/isa/gemm/amx_instructions.h, and traps where the processor would fault.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/numerics/convert.h"

namespace attnd::cpu::ATTND_ISA {

struct TileRegister {
  int64_t row_count;
  int64_t row_bytes;
  alignas(64) std::byte bytes[16][64];
};
inline thread_local TileRegister tile_registers[8];

inline void TrapUnless(bool condition) {
  if (!condition) __builtin_trap();
}

// Models LDTILECFG. In the 64-byte `config`, byte 0 is the palette, bytes 16 to 31 are each tile's
// 16-bit row size, bytes 48 to 55 are each tile's row count, and all other bytes must be 0.
inline void ConfigureTiles(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  TrapUnless(bytes[0] == 1);
  for (int i = 1; i < 64; ++i)
    TrapUnless(bytes[i] == 0 || (i >= 16 && i < 32) || (i >= 48 && i < 56));
  for (int i = 0; i < 8; ++i) {
    tile_registers[i] = {bytes[48 + i], bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8};
    TrapUnless(tile_registers[i].row_count <= 16 && tile_registers[i].row_bytes <= 64);
  }
}

inline TileRegister& GetConfiguredTile(int index) {
  TrapUnless(tile_registers[index].row_count > 0);
  return tile_registers[index];
}

template <int kTile>
void ZeroTile() {
  std::memset(GetConfiguredTile(kTile).bytes, 0, sizeof(TileRegister::bytes));
}

template <int kTile>
void LoadTile(const void* source, int64_t stride_bytes) {
  ZeroTile<kTile>();
  TileRegister& tile = GetConfiguredTile(kTile);
  for (int64_t row = 0; row < tile.row_count; ++row) {
    std::memcpy(tile.bytes[row], static_cast<const std::byte*>(source) + row * stride_bytes,
                tile.row_bytes);
  }
}

template <int kTile>
void StoreTile(void* destination, int64_t stride_bytes) {
  const TileRegister& tile = GetConfiguredTile(kTile);
  for (int64_t row = 0; row < tile.row_count; ++row) {
    std::memcpy(static_cast<std::byte*>(destination) + row * stride_bytes, tile.bytes[row],
                tile.row_bytes);
  }
}

// Models TDPBF16PS: kAccumulator += kLeft × kRight. The accumulator holds f32 values, and each
// 32-bit element of the operands holds two bf16 values that are adjacent in the reduction.
template <int kAccumulator, int kLeft, int kRight>
[[gnu::noinline]] void MultiplyTiles() {
  static_assert(kAccumulator != kLeft && kAccumulator != kRight && kLeft != kRight);
  TileRegister& accumulator = GetConfiguredTile(kAccumulator);
  const TileRegister& left = GetConfiguredTile(kLeft);
  const TileRegister& right = GetConfiguredTile(kRight);
  TrapUnless(accumulator.row_count == left.row_count && accumulator.row_bytes == right.row_bytes &&
             left.row_bytes == 4 * right.row_count);
  for (int64_t row = 0; row < accumulator.row_count; ++row) {
    float row_sums[16];
    uint32_t left_pairs[16];
    std::memcpy(row_sums, accumulator.bytes[row], 64);
    std::memcpy(left_pairs, left.bytes[row], 64);
    for (int64_t pair_index = 0; pair_index < right.row_count; ++pair_index) {
      uint32_t right_pairs[16];
      std::memcpy(right_pairs, right.bytes[pair_index], 64);
      for (int64_t column = 0; column < 16; ++column) {
        row_sums[column] +=
            BitsToFloat(left_pairs[pair_index] << 16) * BitsToFloat(right_pairs[column] << 16) +
            BitsToFloat(left_pairs[pair_index] & 0xffff0000) *
                BitsToFloat(right_pairs[column] & 0xffff0000);
      }
    }
    std::memcpy(accumulator.bytes[row], row_sums, accumulator.row_bytes);
  }
}

}  // namespace attnd::cpu::ATTND_ISA
