// The parts of Protobuf's wire format (protobuf.dev/programming-guides/encoding) that its public
// API does not expose. A field is a tag, which holds its number and wire type, and then a value.
#pragma once

#include <cstdint>

namespace attnd {

enum class WireType : uint8_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };

constexpr int kWireTypeBits = 3;

constexpr uint32_t MakeTag(int field_number, WireType type) {
  return static_cast<uint32_t>(field_number) << kWireTypeBits | static_cast<uint32_t>(type);
}
constexpr int GetFieldNumber(uint32_t tag) { return static_cast<int>(tag >> kWireTypeBits); }
constexpr WireType GetWireType(uint32_t tag) {
  return static_cast<WireType>(tag & ((1 << kWireTypeBits) - 1));
}

}  // namespace attnd
