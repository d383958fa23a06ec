// The widest vector of this build, and the functions that the kernels need on it.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "common/simd.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__x86_64__)
#include <xmmintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for

namespace {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t UintVec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef Bf16 Bf16Vec __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
constexpr auto kLaneIndices = std::make_integer_sequence<int, kLanes>{};

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a < b ? b : a; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index pad_to_lanes(Index size) { return ceil_div(size, kLanes) * kLanes; }

template <int... Lane>
INLINE Vec splat(float x, std::integer_sequence<int, Lane...>) {
  return Vec{((void)Lane, x)...};
}
INLINE Vec splat(float x) { return splat(x, kLaneIndices); }

template <int... Lane>
INLINE IntVec make_lane_mask(int lane, std::integer_sequence<int, Lane...>) {
  return IntVec{Lane...} == lane;
}
INLINE IntVec make_lane_mask(int lane) { return make_lane_mask(lane, kLaneIndices); }

// The vector at an aligned address.
INLINE Vec& vec_at(float* address) { return *reinterpret_cast<Vec*>(address); }

// Both propagate a NaN in x.
INLINE Vec clamp_min(Vec x, Vec low) { return low > x ? low : x; }
INLINE Vec clamp_max(Vec x, Vec high) { return high < x ? high : x; }

// One bit for each lane of x that is above `bound`.
INLINE unsigned compare_greater_bitmask(Vec x, Vec bound) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x, bound, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(x > bound));
#elif defined(__x86_64__)
  return _mm_movemask_ps((__m128)(x > bound));
#elif defined(__aarch64__)
  return vaddvq_u32((uint32x4_t)((x > bound) & IntVec{1, 2, 4, 8}));
#else
  const IntVec bits = (x > bound) & IntVec{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}
INLINE unsigned compare_greater_bitmask(Vec x, float bound) {
  return compare_greater_bitmask(x, splat(bound));
}

// Reads min(count, kLanes) numbers from any address. The other lanes are zero.
template <class T>
INLINE Vec load(const T* source, Index count) {
#if defined(__AVX512F__)
  const __mmask16 lanes = count < kLanes ? (1u << count) - 1 : 0xffff;
  if constexpr (sizeof(T) == 4)
    return _mm512_maskz_loadu_ps(lanes, source);
  else
    return (Vec)(__builtin_convertvector((Bf16Vec)_mm256_maskz_loadu_epi16(lanes, source), UintVec) << 16);
#else
  std::conditional_t<sizeof(T) == 4, Vec, Bf16Vec> raw{};
  if (count >= kLanes)
    std::memcpy(&raw, source, sizeof(raw));
  else
    std::memcpy(&raw, source, count * sizeof(T));
  if constexpr (sizeof(T) == 4)
    return raw;
  else
    return (Vec)(__builtin_convertvector(raw, UintVec) << 16);
#endif
}

// Writes min(count, kLanes) numbers to any address.
INLINE void store(float* target, Vec x, Index count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, count < kLanes ? (1u << count) - 1 : 0xffff, x);
#else
  if (count >= kLanes)
    std::memcpy(target, &x, sizeof(x));
  else
    std::memcpy(target, &x, count * sizeof(float));
#endif
}

// Interleaves a and b, from lane First of each.
template <int First, int... Lane>
INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, IntVec{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

INLINE void transpose(Vec (&rows)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 has no two-source shuffle across its 128-bit halves, so this transposes within them first.
  Vec pairs[8], quads[8];
  UNROLLED_FOR (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  UNROLLED_FOR (int i = 0; i < 8; i += 2) {
    const int source = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_shuffle_ps(pairs[source], pairs[source + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[source], pairs[source + 2], 0xee);
  }
  UNROLLED_FOR (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
#else
  UNROLLED_FOR (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec next[kLanes];
    UNROLLED_FOR (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], kLaneIndices);
      next[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], kLaneIndices);
    }
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
#endif
}

// Lane i of the result is the sum of rows[i], which is overwritten.
INLINE Vec reduce_each_row(Vec (&rows)[kLanes]) {
  UNROLLED_FOR (int round = 1; round <= __builtin_ctz(kLanes); ++round) {
    const int half = kLanes >> round;
    UNROLLED_FOR (int i = 0; i < half; ++i)
      rows[i] = interleave<0>(rows[i], rows[i + half], kLaneIndices) +
                interleave<kLanes / 2>(rows[i], rows[i + half], kLaneIndices);
  }
  return rows[0];
}

INLINE Vec sqrt(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// 2^f for f in [0, 1]: the minimax polynomial that is exact at 0.
INLINE Vec exp2_fraction(Vec f) {
  const Vec tail = 0.055799935f + f * (0.00901699972f + f * 0.00186714452f);
  return 1 + f * (0.693151312f + f * (0.240164444f + f * tail));
}

// 2^x for x below 127, to a relative 2e-7. With denormals flushed it is 0 below -127. NaN propagates.
INLINE Vec exp2(Vec x) {
#if defined(__AVX512F__)
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xffff, exp2_fraction(fraction), x);
#else
  x = clamp_min(x, splat(-126.75f));
  const float magic = 0x1.8p23f + 127;  // adding it leaves the nearest integer, plus 127, in the low bits
  const Vec shifted = (x - 0.5f) + magic;
  return exp2_fraction(x - (shifted - magic)) * (Vec)((UintVec)shifted << 23);
#endif
}

// log2(1 + x) for x in [0, 1], exact to rounding also for tiny x.
INLINE Vec log2_1p(Vec x) {
  const Vec z = x / (2 + x), s = z * z;
  return 2 * kLog2E * z *
         (1 + s * (1.f / 3 + s * (1.f / 5 + s * (1.f / 7 + s * (1.f / 9 + s * (1.f / 11 + s / 13))))));
}

// log2(x) for finite x >= 0. NaN propagates.
INLINE Vec log2(Vec x) {
  const Vec exponent = __builtin_convertvector(((IntVec)x >> 23) - 127, Vec);
  const Vec result = exponent + log2_1p((Vec)(((UintVec)x & 0x7fffff) | 0x3f800000) - 1);
  return x > 0 ? result : x == 0 ? splat(-kInfinity) : x;
}

// log2(1 + 2^x) and its derivative, 1 / (1 + 2^-x).
INLINE Vec softplus2(Vec x) { return clamp_min(x, Vec{}) + log2_1p(exp2(x > 0 ? -x : x)); }
INLINE Vec sigmoid2(Vec x) {
  const Vec small = exp2(x > 0 ? -x : x);
  return (x > 0 ? splat(1) : small) / (1 + small);
}

// The nearest bf16 numbers, and two vectors of such numbers as one vector of pairs.
INLINE Vec round_to_bf16(Vec x) { return (Vec)(((UintVec)x + 0x8000) & 0xffff0000); }
INLINE Vec pack_bf16_pairs(Vec even, Vec odd) { return (Vec)((UintVec)even >> 16 | (UintVec)odd); }

}  // namespace
