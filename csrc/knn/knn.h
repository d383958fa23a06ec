// Maximum inner product search and k-means assignment, without allocating the matrix of all products.
#pragma once

#include <cstdint>

#include "common/isa.h"

// All matrices are contiguous and row-major. No result depends on the thread count.
struct TopKArgs {
  std::int64_t query_count, key_count, feature_count, k;  // 1 <= k <= key_count
  const float *queries, *keys;
  const float* key_bias;  // optional: (key_count,), added to each query's products
  bool is_euclidean;  // whether to select the nearest keys, and write their squared distances as the scores
  float* scores;      // (query_count, k), best first; equal scores keep the keys' order
  std::int64_t* indices;  // (query_count, k), row indices into keys
  int thread_count;
};

struct AssignArgs {
  std::int64_t point_count, feature_count, run_count, k;
  const float *points, *weights;
  const float* centers;  // (run_count, k, feature_count)
  std::int64_t* labels;  // (run_count, point_count): the nearest center
  float* scores;         // (run_count, point_count): point . center - |center|^2 / 2
  float *sums, *totals;  // each center's weighted sum of points, and total weight
  int thread_count;
};

struct KnnKernels {
  void (*compute_top_k)(const TopKArgs&);
  void (*assign_to_centers)(const AssignArgs&);
};

DECLARE_TABLE(KnnKernels, knn_kernels)
