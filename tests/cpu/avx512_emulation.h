// Runs the AVX-512 builds on an AVX2 CPU: -DDIVIDE_FAST_EMULATE_AVX512=ON includes this before each kernel
// source. The compiler splits the 16-lane vectors, and the functions below replace the intrinsics.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>

#define DIVIDE_FAST_EMULATE_AVX512 1
#define __AVX512F__ 1
#if defined(DIVIDE_FAST_EMULATE_BF16)
#define __AVX512BF16__ 1
#define __AVX512VNNI__ 1
#endif

namespace emulation {
namespace {

typedef float Floats __attribute__((vector_size(64)));
typedef std::int32_t Ints __attribute__((vector_size(64)));
typedef std::int16_t Shorts __attribute__((vector_size(64)));
typedef std::uint16_t Halves __attribute__((vector_size(32)));

#define EMULATED [[maybe_unused]] __attribute__((noinline))

EMULATED unsigned compare_greater(Floats a, Floats b) {
  unsigned mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (a[i] > b[i]) << i;
  return mask;
}

template <class Vector, class Element>
EMULATED Vector load_masked(unsigned mask, const void* source) {
  Vector result{};
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) result[i] = static_cast<const Element*>(source)[i];
  return result;
}

EMULATED void store_masked(float* target, unsigned mask, Floats x) {
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) target[i] = x[i];
}

// VREDUCEPS toward negative infinity.
EMULATED Floats get_fraction(Floats x) {
  for (int i = 0; i < 16; ++i) x[i] = std::isinf(x[i]) ? 0 : x[i] - std::floor(x[i]);
  return x;
}

// VSCALEFPS.
EMULATED Floats scale_by_power_of_two(Floats x, Floats exponent) {
  for (int i = 0; i < 16; ++i) x[i] *= std::exp2(double(std::floor(exponent[i])));
  return x;
}

// VDPBF16PS.
EMULATED Floats add_bf16_products(Floats sum, Ints a, Ints b) {
  return sum + (Floats)(a >> 16 << 16) * (Floats)(b >> 16 << 16) + (Floats)(a << 16) * (Floats)(b << 16);
}

// VPMADDWD.
EMULATED Ints multiply_int16_pairs(Shorts a, Shorts b) {
  Ints result;
  for (int i = 0; i < 16; ++i) result[i] = std::int64_t{a[2 * i]} * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return result;
}

}  // namespace
}  // namespace emulation

#undef _mm512_cmp_ps_mask
#undef _mm512_reduce_ps
#define _mm512_cmp_ps_mask(a, b, predicate) emulation::compare_greater(a, b)
#define _mm512_maskz_loadu_ps emulation::load_masked<emulation::Floats, float>
#define _mm256_maskz_loadu_epi16 emulation::load_masked<emulation::Halves, std::uint16_t>
#define _mm512_mask_storeu_ps emulation::store_masked
#define _mm512_reduce_ps(x, mode) emulation::get_fraction(x)
#define _mm512_maskz_scalef_ps(mask, x, exponent) emulation::scale_by_power_of_two(x, exponent)
#define _mm512_dpbf16_ps(sum, a, b) \
  emulation::add_bf16_products(sum, (emulation::Ints)(a), (emulation::Ints)(b))
#define _mm512_dpwssd_epi32(sum, a, b) ((emulation::Ints)(sum) + _mm512_madd_epi16(a, b))
#define _mm512_madd_epi16(a, b) \
  emulation::multiply_int16_pairs((emulation::Shorts)(a), (emulation::Shorts)(b))
