// The matrix layout of all kernels, and the matrix product on it.
#pragma once

#include "common/vec.h"

namespace {

// Columns are split into strips one vector wide, and the rows of a strip are contiguous. Both operands of
// a product are then read sequentially, without a packing pass.
struct Matrix {
  float* data = nullptr;
  Index stride = 0;  // floats from one strip to the next

  // `column` is a multiple of kLanes in all but `entry`.
  float* address(Index row, Index column) const {
    return data + std::size_t(column) / kLanes * stride + row * kLanes;
  }
  Vec& operator()(Index row, Index column) const { return vec_at(address(row, column)); }
  float& entry(Index row, Index column) const { return address(row, column)[column % kLanes]; }
  Matrix submatrix(Index row, Index column) const { return {address(row, column), stride}; }
};

// Operand format of a product: one float per entry, or the bf16 values of two successive rows.
using Format = int;  // values per entry
constexpr Format kFp32 = 1, kBf16 = 2;
template <Format F>
constexpr Index packed_row_count(Index rows) {
  return ceil_div(rows, F);
}

// Writes kLanes rows into an operand, and rounds `rows` in place to the stored values.
template <Format F>
INLINE void store_rows(Matrix operand, Index row, Index column, Vec (&rows)[kLanes]) {
  Vec* target = &operand(row / F, column);
  UNROLLED_FOR (int i = 0; i < kLanes; i += F) {
    if constexpr (F == kBf16) {
      rows[i] = round_to_bf16(rows[i]);
      rows[i + 1] = round_to_bf16(rows[i + 1]);
      target[i / 2] = pack_bf16_pairs(rows[i], rows[i + 1]);
    } else {
      target[i] = rows[i];
    }
  }
}

// The transpose of a row_count x column_count matrix into an operand.
template <Format F>
void pack_transposed(Matrix operand, Matrix x, Index row_count, Index column_count) {
  for (Index column = 0; column < column_count; column += kLanes) {
    for (Index row = 0; row < row_count; row += kLanes) {
      Vec block[kLanes];
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) block[i] = x(row + i, column);
      transpose(block);
      store_rows<F>(operand, column, row, block);
    }
  }
}

INLINE Vec sum_rows(const Vec (&rows)[kLanes]) {
  Vec even = rows[0], odd = rows[1];
  UNROLLED_FOR (int i = 2; i < kLanes; i += 2) {
    even += rows[i];
    odd += rows[i + 1];
  }
  return even + odd;
}

template <Format F>
struct Dot {
  static INLINE Vec add(Vec sum, Vec a, Vec b) {
#if defined(__AVX512BF16__)
    if constexpr (F == kBf16) return _mm512_dpbf16_ps(sum, (__m512bh)b, (__m512bh)a);
#endif
    return sum + a * b;
  }
};

struct SquaredDistance {
  static INLINE Vec add(Vec sum, Vec a, Vec b) { return sum + (a - b) * (a - b); }
};

// A matrix that the caller reads next. matmul prefetches it while it computes.
struct PrefetchTarget {
  Matrix matrix;
  Index rows = 0, columns = 0;
  Index row = 0, column = 0;  // the next position to prefetch

  const float* next_address(Index count) {
    const float* address = matrix.address(row, column);
    row += count;
    if (row >= rows) {
      row = 0;
      column += kLanes;
    }
    return address;
  }
};

// The accumulators cover the latency of the FMA units, of which Arm cores have up to four. kBlockDepth rows
// of the operands fit the L1 cache.
#if defined(__aarch64__)
constexpr int kBlockRows = 4, kBlockStrips = 4;
#else
constexpr int kBlockRows = kLanes == 16 ? 8 : 4, kBlockStrips = 3;
#endif
constexpr Index kBlockDepth = 128;

template <class Term, int Strips>
INLINE void matmul_micro_kernel(Matrix c, const float* a, Matrix b, Index depth, bool accumulate,
                                const float* prefetch_address) {
  Vec sums[kBlockRows][Strips] = {};

#pragma GCC unroll 2
  for (Index k = 0; k < depth * kLanes; k += kLanes) {
    Vec right[Strips];
    UNROLLED_FOR (int s = 0; s < Strips; ++s) right[s] = vec_at(b.data + s * b.stride + k);
    __builtin_prefetch(prefetch_address + k, 0, 2);
    UNROLLED_FOR (int i = 0; i < kBlockRows; ++i) {
      const Vec left = splat(a[k + i]);
      UNROLLED_FOR (int s = 0; s < Strips; ++s) sums[i][s] = Term::add(sums[i][s], left, right[s]);
    }
  }
  UNROLLED_FOR (int s = 0; s < Strips; ++s) {
    Vec* target = &c(0, s * kLanes);
    if (accumulate)
      UNROLLED_FOR (int i = 0; i < kBlockRows; ++i) target[i] += sums[i][s];
    else
      UNROLLED_FOR (int i = 0; i < kBlockRows; ++i) target[i] = sums[i][s];
  }
}

// Computes `rows` rows of c for one group of b's strips, and prefetches the next operands.
template <class Term, int Strips>
__attribute__((noinline)) void matmul_panel(Matrix c, Matrix a, Matrix b, Index rows, Index depth,
                                            bool accumulate, const float* next_a, Matrix next_b,
                                            PrefetchTarget& prefetch) {
  for (Index i = 0; i < rows; i += kBlockRows) {
    const Index strip = i / kLanes;
    const float* left = a.data + strip * a.stride;
    // The first block of a strip of a prefetches the next strip. The second prefetches the next group of b,
    // or `prefetch` in every other strip.
    const float* prefetch_address = i % kLanes          ? next_b.data + strip % kBlockStrips * next_b.stride
                                    : i + kLanes < rows ? left + a.stride
                                                        : next_a;
    if (prefetch.column < prefetch.columns && i % (2 * kLanes) == kBlockRows % kLanes)
      prefetch_address = prefetch.next_address(depth);
    matmul_micro_kernel<Term, Strips>(c.submatrix(i, 0), left + i % kLanes, b, depth, accumulate,
                                      prefetch_address);
  }
}

// c (rows x columns) = or += a^T b, where a is depth x rows and b is depth x columns.
template <class Term>
void matmul(Matrix c, Matrix a, Matrix b, Index rows, Index columns, Index depth, bool accumulate = false,
            PrefetchTarget prefetch = {}) {
  const Index strips = ceil_div(columns, kLanes), chunk = ceil_div(depth, ceil_div(depth, kBlockDepth));
  for (Index k = 0; k < depth; k += chunk) {
    for (Index s = 0, group; s < strips; s += group) {
      group = strips - s == kBlockStrips + 1
                  ? 2
                  : min(strips - s, kBlockStrips);  // a lone strip runs at half speed
      const bool last = s + group == strips;
      const Index next_k = last ? k + chunk : k;
      const auto run = group == kBlockStrips ? matmul_panel<Term, kBlockStrips>
                       : group == 3          ? matmul_panel<Term, 3>
                       : group == 2          ? matmul_panel<Term, 2>
                                             : matmul_panel<Term, 1>;
      run(c.submatrix(0, s * kLanes), a.submatrix(k, 0), b.submatrix(k, s * kLanes), rows,
          min(chunk, depth - k), accumulate || k > 0, a.address(next_k, 0),
          b.submatrix(next_k, last ? 0 : (s + group) * kLanes), prefetch);
    }
  }
}

}  // namespace
