// The memory budget of the random walk, and the cost model that selects its strategy.
#pragma once

#include "loss/matrix_power.h"

namespace {

// The byte budget for n x n matrices. It shrinks as the n x feature_count buffers grow, until the two are
// equal.
inline double compute_matrix_budget(Index n, Index feature_count) {
  const double buffers = 8.0 * n * feature_count * sizeof(float);
  return __builtin_fmax((256 << 20) - buffers, buffers);
}

// The row count of the largest square block of weights within the budget.
template <Format F>
Index compute_max_cached_size(Index n, Index feature_count) {
  return __builtin_sqrt(compute_matrix_budget(n, feature_count) * F / sizeof(float));
}

struct WalkPlan {
  Strategy dense_strategy;
  double max_sparse_density;  // the sparse strategy is faster below this fraction of stored weights
};

// Costs are in multiply-adds per entry of the heat kernel. Elementwise passes count as the multiply-adds that
// take as long.
template <Format F>
WalkPlan plan_walk(Index n, Index graph_feature_count, Index feature_count, const WalkSettings& settings) {
  if (settings.strategy == Strategy::sparse) return {Strategy::cached, kInfinity};
  if (settings.strategy != Strategy::automatic) return {settings.strategy, 0};
  const double steps = settings.steps, entries = double(pad_to_lanes(n)) * pad_to_lanes(n);
  const double heat = (graph_feature_count / double(F) + 16) / 2,
               step = pad_to_lanes(feature_count) * (1.0 / F + 24.0 / n) + 4;
  const double cached_size = min(compute_max_cached_size<F>(n, feature_count), pad_to_lanes(n)),
               cached_fraction = cached_size * cached_size / entries;
  const double stepwise_cost = steps * step + heat + (steps - 1) * (1 - cached_fraction) * heat;
  const double squaring_cost = heat + step + count_power_products(settings.steps) * (0.6 * n + 24);
  const bool uses_squaring =
      squaring_cost < stepwise_cost && 3 * entries * sizeof(float) <= compute_matrix_budget(n, feature_count);

  // The sparse product is bound by FMA latency below eight strips, and has a fixed cost per row and tile.
  const double panel_features = max(pad_to_lanes(feature_count), 6 * kLanes);
  const double sparse_fixed_cost = heat + 3 * kLanes + steps * panel_features * (0.06 + 32.0 / n);
  const double sparse_cost_per_weight = 4 * kLanes + steps * panel_features * 2;
  const double max_sparse_density =
      ((uses_squaring ? squaring_cost : stepwise_cost) - sparse_fixed_cost) / sparse_cost_per_weight;
  if (uses_squaring) return {Strategy::squaring, max_sparse_density};
  return {cached_fraction > 0.15 && steps > 1 ? Strategy::cached : Strategy::streaming, max_sparse_density};
}

}  // namespace
