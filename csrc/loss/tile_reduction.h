// Reductions of a tile along both axes in one pass.
#pragma once

#include "common/tasks.h"

namespace {

struct SumReduction {
  static INLINE Vec combine(Vec a, Vec b) { return a + b; }
  static constexpr float kIdentity = 0;
};

struct MaxReduction {
  static INLINE Vec combine(Vec a, Vec b) { return clamp_min(a, b); }
  static constexpr float kIdentity = -kInfinity;
};

// What one vector of a tile contributes to the results of its columns, and to the result of its row.
struct ReductionTerms {
  Vec column_term, row_term;
};

template <class Reduction>
INLINE Vec reduce_rows(const Vec (&rows)[kLanes]) {
  Vec even = rows[0], odd = rows[1];
  UNROLLED_FOR (int i = 2; i < kLanes; i += 2) {
    even = Reduction::combine(even, rows[i]);
    odd = Reduction::combine(odd, rows[i + 1]);
  }
  return Reduction::combine(even, odd);
}

// Combines compute_terms(row, column) over a tile into `column_results`, and into `row_results` unless that
// is null. Both counts are multiples of kLanes, and `row_count` is at most kTile.
template <class Reduction, class ComputeTerms>
INLINE void reduce_tile(Index row_count, Index column_count, float* column_results, float* row_results,
                        const ComputeTerms compute_terms) {
  Vec row_partials[kTile / kLanes][kLanes];
  for (Index i = 0; row_results && i < row_count; ++i)
    row_partials[i / kLanes][i % kLanes] = splat(Reduction::kIdentity);

  for (Index j = 0; j < column_count; j += kLanes) {
    Vec result = splat(Reduction::kIdentity);
    for (Index i = 0; i < row_count; i += kLanes) {
      Vec block[kLanes], *partials = row_partials[i / kLanes];
      if (row_results) {
        UNROLLED_FOR (int r = 0; r < kLanes; ++r) {
          const ReductionTerms terms = compute_terms(i + r, j);
          block[r] = terms.column_term;
          partials[r] = Reduction::combine(partials[r], terms.row_term);
        }
      } else {
        UNROLLED_FOR (int r = 0; r < kLanes; ++r) block[r] = compute_terms(i + r, j).column_term;
      }
      result = Reduction::combine(result, reduce_rows<Reduction>(block));
    }
    vec_at(column_results + j) = Reduction::combine(vec_at(column_results + j), result);
  }

  for (Index i = 0; row_results && i < row_count; i += kLanes) {
    transpose(row_partials[i / kLanes]);
    vec_at(row_results + i) =
        Reduction::combine(vec_at(row_results + i), reduce_rows<Reduction>(row_partials[i / kLanes]));
  }
}

}  // namespace
