// Row-wise operations that replace chains of small torch operations. Matrices are contiguous and row-major.
#pragma once

#include <cstdint>

#include "common/isa.h"

// target = (f(clamp(source, low, high)) - center) * scale in double precision, where f is the square root or
// the identity. The result is clamped to `max_abs`. NaN stays NaN.
struct ColumnScaling {
  std::int64_t row_count, feature_count;
  const void* source;
  bool is_double;  // the type of `source`; otherwise float
  const double *low, *high, *center, *scale;
  bool apply_sqrt;
  float max_abs;
  float* target;
};

struct ScaledBlock {
  const float* source;
  std::int64_t feature_count;
  float scale;
};

// Writes the scaled blocks side by side.
struct Concatenation {
  std::int64_t row_count, block_count;
  const ScaledBlock* blocks;
  float* target;
};

// Sums the `memberships` rows of each row's neighbors, weighted by distance, and normalizes the sum to 1.
struct NeighborVote {
  std::int64_t row_count, neighbor_count, cluster_count;
  const float* distances;       // (row_count, neighbor_count): squared, ascending
  const std::int64_t* indices;  // (row_count, neighbor_count), row indices into `memberships`
  const float* memberships;
  float bandwidth, exponent;  // Gaussian weights if `bandwidth` is positive, and otherwise a power law
  double* probabilities;      // (row_count, cluster_count)
};

// The mean squared difference between the rows of `x` and `target`, or 2 - 2 cos. With `grad_errors`, writes
// the gradient of `x` to `result`, and otherwise one error per row.
struct RowErrors {
  std::int64_t row_count, feature_count;
  const float *x, *target;
  bool is_cosine;
  const float* grad_errors;
  float* result;
};

// No result depends on the thread count.
struct RowKernels {
  void (*scale_columns)(const ColumnScaling&, int thread_count);
  void (*concatenate_scaled)(const Concatenation&, int thread_count);
  void (*compute_votes)(const NeighborVote&, int thread_count);
  void (*compute_row_errors)(const RowErrors&, int thread_count);
};

DECLARE_TABLE(RowKernels, row_kernels)
