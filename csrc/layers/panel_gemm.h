// Matrix products computed one panel of columns at a time, with the caller's epilogue on each register tile.
//
// With `Int16`, operands are quantized to pairs of 16-bit integers, which x86 multiplies 1.6 to 2 times as
// fast as floats. Each vector along the contracted axis is scaled to a Euclidean norm of kInt16Norm, so by
// the Cauchy-Schwarz inequality no 32-bit sum overflows. At depth 256 the rounding error is a tenth of
// bf16's.
#pragma once

#include "common/matrix.h"
#include "common/workspace.h"

namespace {

constexpr Index kPanel = 2 * kLanes;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileRows = 8;
#else
constexpr int kTileRows = 4;
#endif
#if defined(__AVX2__)
constexpr bool kHasInt16 = true;
#else
constexpr bool kHasInt16 = false;
#endif
constexpr float kInt16Norm = 32000;

constexpr Index pad_to_panel(Index size) { return ceil_div(size, kPanel) * kPanel; }
constexpr Index pad_to_tile(Index size) { return ceil_div(size, kTileRows) * kTileRows; }

// The number of 32-bit entries that hold `depth` values.
template <bool Int16>
constexpr Index count_entries(Index depth) {
  return Int16 ? depth / 2 : depth;
}

// Left operand. Each tile of kTileRows rows is contiguous, as [entry / kLanes][row][entry % kLanes].
struct RowOperand {
  float *data, *scales;
  Index entry_count;
  float* get_tile(Index row) const { return data + row * entry_count; }
};

// Right operand, or the transpose of a left one: entries(e, column) holds entry e of kLanes columns.
struct ColumnOperand {
  Matrix entries;
  float* scales;
  ColumnOperand from_column(Index column) const { return {entries.submatrix(0, column), scales + column}; }
};

// Carves aligned arrays out of one buffer. Without a buffer it only measures.
struct Arena {
  float* buffer = nullptr;
  Index size = 0;

  float* allocate(Index count) {
    const Index offset = size;
    size += ceil_div(count, 16) * 16;
    return buffer ? buffer + offset : nullptr;
  }
  // An odd stride, in cache lines, keeps strips from evicting each other.
  Matrix allocate_matrix(Index rows, Index columns) {
    const Index stride = (ceil_div(rows * kLanes, 16) | 1) * 16;
    return {allocate(stride * pad_to_panel(columns) / kLanes), stride};
  }
  ColumnOperand allocate_columns(Index entry_count, Index columns) {
    return {allocate_matrix(entry_count, columns), allocate(pad_to_panel(columns))};
  }
  RowOperand allocate_rows(Index rows, Index entry_count) {
    return {allocate(pad_to_tile(rows) * entry_count), allocate(pad_to_tile(rows)), entry_count};
  }
};

template <class T>
T* allocate_array(Workspace& workspace, Index count) {
  return reinterpret_cast<T*>(workspace.allocate_floats(count * ceil_div(sizeof(T), sizeof(float))));
}

// Returns build(arena), for an arena that is large enough.
template <class Build>
auto allocate_with(Workspace& workspace, const Build& build) {
  Arena measured;
  build(measured);
  Arena arena{workspace.allocate_floats(measured.size)};
  return build(arena);
}

INLINE float sum_lanes(Vec x) {
  float sum = 0;
  UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

inline float compute_squared_norm(const float* x, Index size) {
  Vec squares = {};
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) squares += load(x + i, kLanes) * load(x + i, kLanes);
  float sum = sum_lanes(squares);
  for (; i < size; ++i) sum += x[i] * x[i];
  return sum;
}

// Like `load` and `store`, for any `count`. On AVX2, a masked load replaces a call of memcpy.
#if defined(__AVX2__) && !defined(__AVX512F__)
INLINE __m256i make_prefix_mask(Index count) {
  return (__m256i)(IntVec{0, 1, 2, 3, 4, 5, 6, 7} < int(count));
}
INLINE Vec load_or_zero(const float* source, Index count) {
  return count >= kLanes ? load(source, kLanes)
         : count > 0     ? _mm256_maskload_ps(source, make_prefix_mask(count))
                         : Vec{};
}
#else
INLINE Vec load_or_zero(const float* source, Index count) { return count > 0 ? load(source, count) : Vec{}; }
#endif
INLINE void store_if_any(float* target, Vec x, Index count) {
  if (count > 0) store(target, x, count);
}

// The quantization step of vectors with the given squared norms. A NaN or infinity reaches the product
// through it.
INLINE Vec compute_step(Vec squared_norms) { return sqrt(squared_norms + 1e-30f) * (1 / kInt16Norm); }

INLINE Vec quantize_pair(Vec low, Vec high, Vec inverse_step) {
  constexpr float magic = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  return (Vec)(((UintVec)(low * inverse_step + magic) & 0xffff) | (UintVec)(high * inverse_step + magic)
                                                                      << 16);
}

// Packs kLanes-wide slices of `Count` rows. read(row, feature) returns one, and write(entry, block) takes
// all. Feature f is paired with f + kLanes.
template <bool Int16, int Count, class Read, class Write>
INLINE void pack_along_features(Index padded_depth, float* scales, const Read& read, const Write& write) {
  Vec inverse_steps = {};
  if constexpr (Int16) {
    Vec squares[kLanes] = {};
    for (Index feature = 0; feature < padded_depth; feature += kLanes) {
      UNROLLED_FOR (int i = 0; i < Count; ++i) {
        const Vec x = read(i, feature);
        squares[i] += x * x;
      }
    }
    const Vec steps = compute_step(reduce_each_row(squares));
    store(scales, steps, Count);
    inverse_steps = 1 / steps;
  }
  for (Index feature = 0; feature < padded_depth; feature += Int16 ? kPanel : kLanes) {
    Vec block[Count];
    UNROLLED_FOR (int i = 0; i < Count; ++i) {
      block[i] = read(i, feature);
      if constexpr (Int16)
        block[i] = quantize_pair(block[i], read(i, feature + kLanes), splat(inverse_steps[i]));
    }
    write(count_entries<Int16>(feature), block);
  }
}

// Packs the tile of a left operand that starts at `row`, from read(row in tile, feature).
template <bool Int16, class Read>
INLINE void pack_row_tile(RowOperand target, Index row, Index padded_depth, const Read& read) {
  pack_along_features<Int16, kTileRows>(padded_depth, target.scales + row, read,
                                        [&](Index entry, auto& block) {
                                          float* tile = target.get_tile(row) + entry * kTileRows;
                                          UNROLLED_FOR (int i = 0; i < kTileRows; ++i)
                                            vec_at(tile + i * kLanes) = block[i];
                                        });
}

// Packs the first min(row_count, kPanel) rows of the row-major `source` as the columns of one panel.
template <bool Int16>
void pack_transposed_panel(ColumnOperand target, const float* source, Index row_count, Index depth) {
  for (Index first = 0; first < kPanel; first += kLanes) {
    const auto write = [&](Index entry, Vec(&block)[kLanes]) {
      transpose(block);
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) target.entries(entry + i, first) = block[i];
    };
    const auto read_full = [&](int i, Index feature) {
      return load(source + (first + i) * depth + feature, kLanes);
    };
    const auto read_edge = [&](int i, Index feature) {
      return first + i < row_count ? load_or_zero(source + (first + i) * depth + feature, depth - feature)
                                   : Vec{};
    };
    if (row_count >= kPanel && depth % kPanel == 0)
      pack_along_features<Int16, kLanes>(depth, target.scales + first, read_full, write);
    else
      pack_along_features<Int16, kLanes>(pad_to_panel(depth), target.scales + first, read_edge, write);
  }
}

// Packs one strip of columns from read(row), pairing row r with r + Distance. `depth` is a multiple of 2 *
// Distance.
template <bool Int16, int Distance, class Read>
INLINE void pack_strip(ColumnOperand target, Index depth, const Read& read) {
  if constexpr (Int16) {
    Vec even = {}, odd = {};
    for (Index row = 0; row < depth; row += 2) {
      const Vec first = read(row), second = read(row + 1);
      even += first * first;
      odd += second * second;
    }
    const Vec step = vec_at(target.scales) = compute_step(even + odd), inverse_step = 1 / step;
    for (Index row = 0; row < depth; row += 2 * Distance) {
      UNROLLED_FOR (int i = 0; i < Distance; ++i)
        target.entries(row / 2 + i, 0) = quantize_pair(read(row + i), read(row + i + Distance), inverse_step);
    }
  } else {
    for (Index row = 0; row < depth; ++row) target.entries(row, 0) = read(row);
  }
}

// Lane i of the result sums term(feature, slice) over the kLanes-wide slices of row i of the row-major
// `source`. A product with a single row uses this, since packing the other operand would cost more than the
// product.
template <class Term>
INLINE Vec reduce_rows(const float* source, Index row_count, Index depth, const Term& term) {
  Vec sums[kLanes] = {};
  Index feature = 0;
  for (; row_count >= kLanes && feature + kLanes <= depth; feature += kLanes)
    UNROLLED_FOR (int i = 0; i < kLanes; ++i)
      sums[i] += term(feature, load(source + i * depth + feature, kLanes));
  for (; feature < depth; feature += kLanes) {
    UNROLLED_FOR (int i = 0; i < kLanes; ++i)
      sums[i] +=
          term(feature, load_or_zero(source + i * depth + feature, i < row_count ? depth - feature : 0));
  }
  return reduce_each_row(sums);
}

using Tile = Vec[kTileRows][2];

template <bool Int16>
INLINE void multiply_add(Vec& sum, Vec a, Vec b) {
  if constexpr (!Int16) {
    sum += a * b;
  } else {
#if defined(__AVX512VNNI__)
    sum = (Vec)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
    sum = (Vec)((UintVec)sum + (UintVec)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVX2__)
    sum = (Vec)((UintVec)sum + (UintVec)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#endif
#if defined(__AVX2__) && !defined(DIVIDE_FAST_EMULATE_AVX512)
    asm("" : "+v"(sum));  // stops the compiler from reassociating the integer sums, which spills registers
#endif
  }
}

// Adds the outer product of get_left(row in tile) and entry `entry` of `right`.
template <bool Int16, class GetLeft>
INLINE void add_outer_product(Tile& tile, Matrix right, Index entry, const GetLeft& get_left) {
  const Vec first = right(entry, 0), second = right(entry, kLanes);
  UNROLLED_FOR (int i = 0; i < kTileRows; ++i) {
    const Vec left = splat(get_left(i));
    multiply_add<Int16>(tile[i][0], left, first);
    multiply_add<Int16>(tile[i][1], left, second);
  }
}

template <bool Int16>
INLINE void dequantize(Tile& tile, const float* row_scales, float* column_scales) {
  if constexpr (Int16) {
    UNROLLED_FOR (int i = 0; i < kTileRows; ++i) {
      UNROLLED_FOR (int s = 0; s < 2; ++s)
        tile[i][s] = __builtin_convertvector((IntVec)tile[i][s], Vec) * row_scales[i] *
                     vec_at(column_scales + s * kLanes);
    }
  }
}

// Adds to the zeroed `tile` the product of the rows of `left` from `row` and the first panel of `right`.
template <bool Int16>
INLINE void multiply_tile(Tile& tile, RowOperand left, Index row, ColumnOperand right) {
  const float* block = left.get_tile(row);
  for (Index entry = 0; entry < left.entry_count; entry += kLanes, block += kTileRows * kLanes) {
    UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane)
      add_outer_product<Int16>(tile, right.entries, entry + lane,
                               [&](int i) { return block[i * kLanes + lane]; });
  }
  dequantize<Int16>(tile, left.scales + row, right.scales);
}

// The same for the transpose of `left`, from its column `column`.
template <bool Int16>
INLINE void multiply_transposed_tile(Tile& tile, ColumnOperand left, Index column, ColumnOperand right,
                                     Index entry_count) {
  const float* first = &left.entries.entry(0, column);
#pragma GCC unroll 4
  for (Index entry = 0; entry < entry_count; ++entry) {
    add_outer_product<Int16>(tile, right.entries, entry, [&](int i) {
      return first[i / kLanes * left.entries.stride + entry * kLanes + i % kLanes];
    });
  }
  dequantize<Int16>(tile, left.scales + column, right.scales);
}

}  // namespace
