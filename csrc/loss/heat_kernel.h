// The heat kernel, without its diagonal of ones.
#pragma once

#include "loss/embedding.h"

namespace {

// Heat kernel weights as an operand, and the accumulator of their column sums.
struct AffinityMatrix {
  Matrix matrix;
  float* sums = nullptr;
};

// Adds `count` rows of `size` partial sums into the first, which it returns.
inline float* sum_partial_sums(float* sums, Index count, Index size) {
  for (Index i = 1; i < count; ++i)
    for (Index j = 0; j < size; j += kLanes) vec_at(sums + j) += vec_at(sums + i * size + j);
  return sums;
}

template <Format F>
class HeatKernel {
 public:
  const Index n;

  HeatKernel(Context& context, const Embedding<F>& z, const WalkSettings& settings)
      : n(z.rows),
        z_(z),
        exact_(settings.exact_distances),
        bias_(context.allocate_floats(pad_to_lanes(n))),
        products_(context, min(n, kTile), min(n, kTile)) {
    // In base 2, the exponent is scale * product + bias[i] + bias[j].
    const float log2_inverse_sigma = __builtin_fmin(kLog2E / settings.sigma, 1e37);
    scale_ = exact_ ? -log2_inverse_sigma : 2 * log2_inverse_sigma;
    for (Index i = 0; i < pad_to_lanes(n); ++i)
      bias_[i] = z.bias[i] - (exact_ || z.product_scale[i] == 0 ? 0 : log2_inverse_sigma);
  }

  // The weights between `rows` and `columns` in format To, and their transpose if `mirror` has a matrix.
  template <Format To>
  void compute_tile(Range rows, Range columns, int thread_index, AffinityMatrix weights,
                    AffinityMatrix mirror = {}, PrefetchTarget prefetch = {}) const {
    const Matrix products = To == kFp32 ? weights.matrix : products_[thread_index];
    if (F == kFp32 && exact_)
      z_.template compute_products<SquaredDistance>(products, rows, z_, columns, prefetch);
    else
      z_.compute_products(products, rows, z_, columns, prefetch);

    for (Index j = 0; j < columns.size(); j += kLanes) {
      const Vec scale = z_.get_strip_scales(columns.begin + j, scale_),
                bias = vec_at(bias_ + columns.begin + j);
      Vec sums{};
      for (Index i = 0; i < rows.size(); i += kLanes) {
        const Index row = rows.begin + i;
        const Vec* source = &products(i, j);
        Vec block[kLanes];
        UNROLLED_FOR (int r = 0; r < kLanes; ++r)
          block[r] = exp2(
              clamp_max(z_.apply_row_scale(source[r], row + r) * scale + (bias + bias_[row + r]), Vec{}));
        if (row == columns.begin + j)
          UNROLLED_FOR (int r = 0; r < kLanes; ++r) block[r] = make_lane_mask(r) ? Vec{} : block[r];
        store_rows<To>(weights.matrix, i, j, block);
        sums += sum_rows(block);
        if (!mirror.matrix.data) continue;
        transpose(block);
        store_rows<To>(mirror.matrix, j, i, block);
        if (mirror.sums) vec_at(mirror.sums + i) += sum_rows(block);
      }
      if (weights.sums) vec_at(weights.sums + j) += sums;
    }
  }

  // The weights within `range` in fp32. They are symmetric, so only half is computed.
  void compute_diagonal_tile(Range range, int thread_index, AffinityMatrix weights) const {
    constexpr Index kBlock = kBlockStrips * kLanes;
    for (Index j = 0; j < range.size(); j += kBlock) {
      const Range columns{range.begin + j, min(range.end, range.begin + j + kBlock)};
      compute_tile<kFp32>(columns, columns, thread_index, {weights.matrix.submatrix(j, j), weights.sums + j});
      compute_tile<kFp32>({range.begin, columns.begin}, columns, thread_index,
                          {weights.matrix.submatrix(0, j), weights.sums + j},
                          {weights.matrix.submatrix(j, 0), weights.sums});
    }
  }

  PrefetchTarget make_prefetch_target(Range range) const { return z_.make_prefetch_target(range); }

  // The whole matrix and its sums. It is symmetric, so only half is computed.
  template <Format To>
  AffinityMatrix compute_matrix(Context& context) const {
    const Tiling tiles = make_triangle_tiling(n);
    const Index size = pad_to_lanes(n);
    const Matrix matrix = context.allocate_matrix(size / To, n);
    // One row of sums per tile, so that threads never share an entry.
    float* sums = context.allocate_zeros(tiles.count * size);
    const auto get_tile = [&](Index i, Index j) {
      return AffinityMatrix{matrix.submatrix(tiles[i].begin / To, tiles[j].begin),
                            sums + i * size + tiles[j].begin};
    };
    context.run_triangle(tiles.count, [&](Index i, Index j, int thread_index) {
      compute_tile<To>(tiles[i], tiles[j], thread_index, get_tile(i, j),
                       i == j ? AffinityMatrix{} : get_tile(j, i));
    });
    return {matrix, sum_partial_sums(sums, tiles.count, size)};
  }

 private:
  const Embedding<F>& z_;
  const bool exact_;
  float scale_;
  float* const bias_;
  const PerThreadMatrix products_;
};

}  // namespace
