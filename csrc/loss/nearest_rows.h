// Each row's nearest other row by cosine, from which sigma="auto" is computed.
#pragma once

#include "loss/embedding.h"
#include "loss/tile_reduction.h"

namespace {

// Writes the result for rows [start, stop). A row without another present row gets index 0.
inline void find_nearest_rows(Context& context, const Embedding<kFp32>& z, Index start, Index stop,
                              std::int64_t* result) {
  const Index n = z.rows, first = start / kLanes * kLanes;
  float* const max_cosines = context.allocate_floats(pad_to_lanes(n));
  std::int32_t* const indices = context.allocate<std::int32_t>(pad_to_lanes(n));
  for (Index i = 0; i < pad_to_lanes(n); ++i) {
    max_cosines[i] = -kInfinity;
    indices[i] = 0;
  }

  const auto update_maxima = [&](Matrix cosines, Range candidates, Range targets) {
    for (Index j = 0; j < targets.size(); j += kLanes) {
      Vec& max_cosine = vec_at(max_cosines + targets.begin + j);
      IntVec& index = *reinterpret_cast<IntVec*>(indices + targets.begin + j);
      for (Index i = 0; i < candidates.size(); i += kLanes) {
        const Index row = candidates.begin + i;
        Vec block[kLanes];
        UNROLLED_FOR (int r = 0; r < kLanes; ++r) block[r] = cosines(i + r, j) + z.bias[row + r];
        if (row == targets.begin + j)
          UNROLLED_FOR (int r = 0; r < kLanes; ++r)
            block[r] = make_lane_mask(r) ? splat(-kInfinity) : block[r];
        const Vec block_max = reduce_rows<MaxReduction>(block);
        if (!compare_greater_bitmask(block_max, max_cosine)) continue;
        const IntVec is_better = block_max > max_cosine;
        UNROLLED_FOR (int r = 0; r < kLanes; ++r)
          index = (is_better & (block[r] == block_max)) ? IntVec{} + std::int32_t(row + r) : index;
        max_cosine = is_better ? block_max : max_cosine;
      }
    }
  };

  const bool is_symmetric = start == 0 && stop == n;
  const TileGrid grid = is_symmetric ? TileGrid::make_triangular(n, context.thread_count)
                                     : TileGrid::make_rectangular(stop - first, n, context.thread_count);
  const PerThreadMatrix tiles(context, kTile, 2 * kTile);
  grid.run(context, [&](Range local_targets, Range candidates, Index, int thread_index) {
    const Range targets{first + local_targets.begin, first + local_targets.end};
    const Matrix cosines = tiles[thread_index], mirror = cosines.submatrix(0, kTile);
    z.compute_products(cosines, candidates, z, targets);
    update_maxima(cosines, candidates, targets);
    if (!is_symmetric || candidates.begin == targets.begin) return;
    pack_transposed<kFp32>(mirror, cosines, candidates.size(), targets.size());
    update_maxima(mirror, targets, candidates);
  });
  for (Index i = start; i < stop; ++i) result[i - start] = indices[i];
}

}  // namespace
