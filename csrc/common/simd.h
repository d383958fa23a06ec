// Number types for the kernels. Everything has internal linkage, so the linker cannot mix the builds.
#pragma once

#include <cstdint>

namespace {

using Bf16 = std::uint16_t;

inline float to_float(float value) { return value; }
inline float to_float(Bf16 value) { return __builtin_bit_cast(float, std::uint32_t{value} << 16); }

// Rounds to nearest, ties to even. A quiet NaN propagates.
template <class T>
inline T from_float(float value) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return value;
  } else {
    const auto bits = __builtin_bit_cast(std::uint32_t, value);
    return static_cast<T>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
  }
}

}  // namespace
