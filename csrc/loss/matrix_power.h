// M^t by repeated squaring.
//
// With D the degrees, B_t = D M^t is symmetric and B_(s+t) = B_s D^-1 B_t, so each product is half computed
// and half mirrored. A squaring takes D from its own operand, which keeps rounding from compounding over many
// steps.
#pragma once

#include "loss/heat_kernel.h"

namespace {

inline Index count_power_products(Index steps) {
  return 62 - __builtin_clzll(steps) + __builtin_popcountll(steps);
}

inline void compute_column_sums(Context& context, Matrix matrix, Index n, float* sums) {
  context.run_tiles(n, [&](Range columns, int) {
    for (Index j = columns.begin; j < columns.end; j += kLanes) {
      Vec total{};
      for (Index i = 0; i < n; i += kLanes)
        total += sum_rows(*reinterpret_cast<Vec(*)[kLanes]>(&matrix(i, j)));
      vec_at(sums + j) = total;
    }
  });
}

inline void scale_rows(Context& context, Matrix result, Matrix matrix, Index n, const float* scales) {
  context.run_tiles(n, [&](Range columns, int) {
    for (Index j = columns.begin; j < columns.end; j += kLanes)
      for (Index i = 0; i < n; ++i) result(i, j) = matrix(i, j) * scales[i];
  });
}

// result = a^T b, which the caller knows to be symmetric.
inline void compute_symmetric_product(Context& context, Matrix result, Matrix a, Matrix b, Index n) {
  const Tiling tiles = make_triangle_tiling(n);
  context.run_triangle(tiles.count, [&](Index row_tile, Index column_tile, int) {
    const Range rows = tiles[row_tile], columns = tiles[column_tile];
    matmul<Dot<kFp32>>(result.submatrix(rows.begin, columns.begin), a.submatrix(0, rows.begin),
                       b.submatrix(0, columns.begin), rows.size(), columns.size(), n);
    if (row_tile != column_tile)
      pack_transposed<kFp32>(result.submatrix(columns.begin, rows.begin),
                             result.submatrix(rows.begin, columns.begin), rows.size(), columns.size());
  });
}

// B_steps with its diagonal, in fp32, and its sums.
template <Format F>
AffinityMatrix compute_affinity_power(Context& context, const HeatKernel<F>& heat, Index steps) {
  const Index n = heat.n;
  auto [power, sums] = heat.template compute_matrix<kFp32>(context);
  for (Index i = 0; i < pad_to_lanes(n); ++i) {
    power.entry(i, i) = 1;
    sums[i] += 1;
  }
  if (steps == 1) return {power, sums};

  float* scales = context.allocate_floats(pad_to_lanes(n));
  Matrix next = context.allocate_matrix(n, n), transition;
  if (steps & (steps - 1)) {
    for (Index i = 0; i < n; i += kLanes) vec_at(scales + i) = 1 / vec_at(sums + i);
    transition = context.allocate_matrix(n, n);
    scale_rows(context, transition, power, n, scales);
  }
  for (int bit = 62 - __builtin_clzll(steps); bit >= 0; --bit) {
    for (Index i = 0; i < n; i += kLanes) vec_at(scales + i) = 1 / sqrt(vec_at(sums + i));
    scale_rows(context, power, power, n, scales);
    compute_symmetric_product(context, next, power, power, n);
    if (steps >> bit & 1)
      compute_symmetric_product(context, power, next, transition, n);
    else
      std::swap(power, next);
    for (Index i = n; i < pad_to_lanes(n); ++i) power.entry(i, i) = 1;
    compute_column_sums(context, power, n, sums);
  }
  return {power, sums};
}

}  // namespace
