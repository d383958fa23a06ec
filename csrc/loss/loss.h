// The interface of the loss kernels. Every array is contiguous.
#pragma once

#include <cstdint>

#include "common/isa.h"

// A matrix of fp32 or bf16 rows. `data` is null where the argument is absent.
struct InputMatrix {
  const void* data;
  std::int64_t rows, feature_count;
  bool bf16;
};

// `cached` stores as much of the heat kernel as fits. For tests, `partial_cache` stores only a part.
enum class Strategy { automatic, streaming, cached, squaring, partial_cache, sparse };

struct WalkSettings {
  double sigma;
  bool exact_distances;  // subtract rows instead of expanding the square
  std::int64_t steps;
  Strategy strategy;
};

struct LossInputs {
  InputMatrix query, key, graph, negatives;  // `query` stacks its sets
  double temperature, alpha;
  WalkSettings walk;
  int thread_count;
};

// Per query row. All but `loss` may be null together.
struct ForwardOutput {
  float *loss, *query_row_grad, *temperature_row_grad, *lse;
};

// Rows [start, stop) of the heat kernel without its diagonal, times x.
struct AffinityMatmulArgs {
  InputMatrix z, x;
  const std::uint8_t* mask;
  WalkSettings walk;
  std::int64_t start, stop;
  float* cache;  // null, or get_affinity_cache_size(n, stop - start) floats that store the rows
  bool cache_filled;
  float *product, *sums;
  int thread_count;
};

// The float count for the rows in any build's layout and alignment.
constexpr std::int64_t get_affinity_cache_size(std::int64_t n, std::int64_t rows) {
  return (n + 16) * (rows + 32) + 16;
}

// (M^t - I) x or its transpose, for the graph embeddings z.
struct DisplacementArgs {
  InputMatrix z, x;
  const std::uint8_t* mask;
  WalkSettings walk;
  bool transposed;
  float* result;
  int thread_count;
};

struct LossKernels {
  void (*forward)(const LossInputs&, const std::uint8_t* mask, const ForwardOutput&);
  void (*compute_key_grads)(const LossInputs&, const std::uint8_t* mask, const float* weights,
                            const float* lse, float* key_grad, float* negative_grad);
  void (*compute_transition_matrix)(const InputMatrix& z, const WalkSettings&, float* result,
                                    int thread_count);
  void (*multiply_affinity)(const AffinityMatmulArgs&);
  void (*compute_displacement)(const DisplacementArgs&);
  void (*find_nearest_rows)(const InputMatrix& z, const std::uint8_t* mask, std::int64_t start,
                            std::int64_t stop, std::int64_t* result, int thread_count);
};

DECLARE_TABLE(LossKernels, loss_kernels)
