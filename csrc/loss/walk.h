// The random walk in each of its strategies.
#pragma once

#include "loss/sparse_affinity.h"
#include "loss/walk_strategy.h"

namespace {

// The most probability that the sparse strategy may drop from a row of M^t.
constexpr float kMaxDroppedMass = 1e-5f;

// Multiplies n x feature_count matrices by M^t - I. Accumulating each row's displacement, not its value,
// keeps the small gradient of a row without neighbors exact.
template <Format F>
class Walk {
 public:
  // The loss of a well-trained row and its gradient are proportional to 1 - p_positive, so the dropped mass
  // is bounded relative to `min_negative_probability`, a lower bound of that, plus the mass that leaves the
  // row.
  Walk(Context& context, const Embedding<F>& graph, Index feature_count, const WalkSettings& settings,
       float min_negative_probability)
      : context_(context),
        heat_(context, graph, settings),
        sparse_(
            context, heat_,
            {kMaxDroppedMass / settings.steps, kMaxDroppedMass / settings.steps * min_negative_probability}),
        n_(graph.rows),
        feature_count_(feature_count),
        steps_(settings.steps),
        degrees_(context.allocate_floats(pad_to_lanes(n_))),
        product_(context.allocate_matrix(n_, feature_count)) {
    for (Index i = 0; i < pad_to_lanes(n_); ++i) degrees_[i] = 1;
    const WalkPlan plan = plan_walk<F>(n_, graph.feature_count, feature_count, settings);
    const Strategy strategy = build_sparse(plan.max_sparse_density) ? Strategy::sparse : plan.dense_strategy;
    const Index max_cached_size =
        strategy == Strategy::partial_cache ? n_ * 2 / 3 : compute_max_cached_size<F>(n_, feature_count);
    const Index cached_size = strategy == Strategy::streaming ? 0 : max_cached_size / kLanes * kLanes;
    if (strategy == Strategy::sparse) {
      is_sparse_ = true;
    } else if (strategy == Strategy::squaring) {
      const auto [power, sums] = compute_affinity_power(context, heat_, steps_);
      for (Index i = 0; i < pad_to_lanes(n_); ++i) degrees_[i] = std::exchange(power.entry(i, i), 0);
      if constexpr (F == kBf16) round_to_bf16_in_place(power);
      compute_column_sums(context, power, n_, sums);
      weights_ = {pack_operand<F>(context, power, n_, n_), sums};
      steps_ = 1;
    } else if (cached_size >= n_) {
      weights_ = heat_.template compute_matrix<F>(context);
    } else {
      weights_.sums = context.allocate_zeros(pad_to_lanes(n_));
      tiles_ = PerThreadMatrix(context, min(n_, kTile), 2 * min(pad_to_lanes(n_), kTile));
      partial_cache_ = context.allocate_matrix(cached_size / F, cached_size);
      partial_cache_size_ = cached_size;
      return;
    }
    finish_degrees();
  }

  // (M^t - I) x, given x also as an operand.
  Matrix compute_displacement(Matrix x, Matrix operand) {
    if (is_sparse_) return compute_sparse_displacement(x);
    const Matrix displacement = context_.allocate_matrix(n_, feature_count_);
    const Matrix next =
        steps_ > 1 ? context_.allocate_matrix(pad_to_lanes(n_) / F, feature_count_) : Matrix{};
    for (Index step = 0; step < steps_; ++step) {
      multiply_affinity(step ? next : operand);
      context_.run_tiles(n_, [&](Range rows, int) {
        update_displacement(rows, x, displacement, step == 0, step + 1 < steps_ ? next : Matrix{});
      });
    }
    return displacement;
  }

  // (M^t - I)^T x = D (M^t - I) D^-1 x, since the heat kernel is symmetric. x is overwritten.
  Matrix compute_transposed_displacement(Matrix x) {
    if (!has_degrees_) multiply_affinity({});
    scale_by_degrees(x, true);
    const Matrix displacement = compute_displacement(x, pack_operand<F>(context_, x, n_, feature_count_));
    scale_by_degrees(displacement, false);
    return displacement;
  }

 private:
  // Builds the sparse matrix if its density is below `max_density` and it fits the budget.
  bool build_sparse(double max_density) {
    const double entries = double(pad_to_lanes(n_)) * pad_to_lanes(n_);
    const double free_bytes = compute_matrix_budget(n_, feature_count_) - sparse_.get_index_bytes();
    const double max_stored_density = __builtin_fmin(1, free_bytes / sparse_.kBytesPerWeight / entries);
    double capacity = max_stored_density;
    if (max_density < kInfinity) {
      max_density = __builtin_fmin(max_density, max_stored_density);
      if (max_density < 0.02) return false;
      // The estimate counts the weights that a row keeps, but not those that only their columns keep.
      if (1.25 * sparse_.estimate_density() > max_density) return false;
      capacity = __builtin_fmin(capacity, 1.5 * max_density);
    }
    weights_.sums = capacity > 0 ? sparse_.build(capacity * entries) : nullptr;
    return weights_.sums;
  }

  Matrix compute_sparse_displacement(Matrix x) {
    const Matrix displacement = context_.allocate_matrix(n_, feature_count_);
    float *operand = sparse_.allocate_operand(feature_count_),
          *next = sparse_.allocate_operand(feature_count_);
    context_.run_tiles(
        n_, [&](Range rows, int) { sparse_.pack_operand_rows(operand, rows, x, {}, feature_count_); });
    for (Index step = 0; step < steps_; ++step) {
      context_.run_tiles(n_, [&](Range rows, int) {
        sparse_.multiply(product_, rows, operand, feature_count_);
        update_displacement(rows, x, displacement, step == 0, {});
        if (step + 1 < steps_) sparse_.pack_operand_rows(next, rows, x, displacement, feature_count_);
      });
      std::swap(operand, next);
    }
    return displacement;
  }

  void finish_degrees() {
    for (Index i = 0; i < pad_to_lanes(n_); ++i) degrees_[i] += weights_.sums[i];
    has_degrees_ = true;
  }

  void round_to_bf16_in_place(Matrix matrix) const {
    for (Index j = 0; j < n_; j += kLanes)
      for (Index i = 0; i < n_; ++i) matrix(i, j) = round_to_bf16(matrix(i, j));
  }

  void scale_by_degrees(Matrix x, bool divide) const {
    context_.run_tiles(n_, [&](Range rows, int) {
      for (Index i = rows.begin; i < rows.end; ++i) {
        const float scale = divide ? 1 / degrees_[i] : degrees_[i];
        for (Index column = 0; column < feature_count_; column += kLanes) x(i, column) *= scale;
      }
    });
  }

  // Moves each row toward the weighted mean of its neighbors, and writes the next step's operand.
  void update_displacement(Range rows, Matrix x, Matrix displacement, bool first, Matrix next) const {
    alignas(64) float inverse_degrees[kTile];
    for (Index i = 0; i < rows.size(); i += kLanes)
      vec_at(inverse_degrees + i) = 1 / vec_at(degrees_ + rows.begin + i);
    for (Index column = 0; column < feature_count_; column += kLanes) {
      for (Index row = rows.begin; row < rows.end; row += kLanes) {
        const Vec *start = &x(row, column), *product = &product_(row, column);
        const float *sums = weights_.sums + row, *inverse_degree = inverse_degrees + (row - rows.begin);
        Vec *offset = &displacement(row, column), block[kLanes];
        UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
          const Vec before = first ? Vec{} : offset[i];
          // Subtracting the row as rounded in the operand keeps errors from accumulating over the steps.
          const Vec current = F == kBf16 && next.data ? round_to_bf16(start[i] + before) : start[i] + before;
          offset[i] = before + (product[i] - sums[i] * current) * inverse_degree[i];
          block[i] = start[i] + offset[i];
        }
        if (next.data) store_rows<F>(next, row, column, block);
      }
    }
  }

  // product_ = weights times `operand`. Without an operand, only the degrees are computed.
  void multiply_affinity(Matrix operand) {
    if (!weights_.matrix.data) {
      stream_tiles(operand);
      if (!has_degrees_) finish_degrees();
      return;
    }
    context_.run_tiles(n_, [&](Range rows, int) {
      matmul<Dot<F>>(product_.submatrix(rows.begin, 0), weights_.matrix.submatrix(0, rows.begin), operand,
                     rows.size(), feature_count_, packed_row_count<F>(n_));
    });
  }

  // Each tile of weights serves both its rows and its columns.
  void stream_tiles(Matrix operand) const {
    context_.run_tiles(n_, [&](Range rows, int) { fill_zeros(product_, rows, feature_count_); });
    TileGrid::make_triangular(n_, context_.thread_count)
        .run(context_, [&](Range rows, Range columns, Index, int thread_index) {
          stream_tile(rows, columns, operand, thread_index);
        });
  }

  void stream_tile(Range rows, Range columns, Matrix operand, int thread_index) const {
    const auto sums = [&](Range range) { return has_degrees_ ? nullptr : weights_.sums + range.begin; };
    const auto accumulate = [&](Matrix weights, Range from, Range to, PrefetchTarget prefetch) {
      matmul<Dot<F>>(product_.submatrix(to.begin, 0), weights, operand.submatrix(from.begin / F, 0),
                     to.size(), feature_count_, from.size() / F, true, prefetch);
    };
    const bool diagonal = rows.begin == columns.begin,
               is_cached = max(rows.end, columns.end) <= partial_cache_size_;
    const AffinityMatrix tile{
        is_cached ? partial_cache_.submatrix(rows.begin / F, columns.begin) : tiles_[thread_index],
        sums(columns)};
    const AffinityMatrix mirror{is_cached ? partial_cache_.submatrix(columns.begin / F, rows.begin)
                                          : tiles_[thread_index].submatrix(0, columns.size()),
                                sums(rows)};
    if (!is_cached || !has_degrees_)
      heat_.template compute_tile<F>(
          rows, columns, thread_index, tile, diagonal ? AffinityMatrix{} : mirror,
          {operand.submatrix(columns.begin / F, 0), columns.size() / F, operand.data ? feature_count_ : 0});
    if (!operand.data) return;
    if (!diagonal)
      accumulate(mirror.matrix, columns, rows,
                 {product_.submatrix(columns.begin, 0), columns.size(), feature_count_});
    accumulate(tile.matrix, rows, columns,
               heat_.make_prefetch_target({columns.end, min(n_, columns.end + kTile)}));
  }

  Context& context_;
  const HeatKernel<F> heat_;
  SparseAffinity<F> sparse_;
  const Index n_, feature_count_;
  Index steps_;
  float* const degrees_;  // the row sums, including the diagonal
  const Matrix product_;
  AffinityMatrix weights_;  // no matrix in the streaming and sparse strategies
  PerThreadMatrix tiles_;
  Matrix partial_cache_;  // the stored block of a heat kernel that exceeds the budget
  Index partial_cache_size_ = 0;
  bool has_degrees_ = false, is_sparse_ = false;
};

// (M^t - I) x or its transpose, on the graph of `inputs`. `operand` is x packed, and absent for the
// transpose.
template <Format F>
Matrix run_walk(Context& context, const LossInputs& inputs, const Embedding<F>& keys, Matrix x,
                Matrix operand = {}) {
  const Embedding<F> graph = inputs.graph.data ? Embedding<F>(context, {inputs.graph}) : keys;
  // No negative's logit is more than 2 / temperature below the positive's.
  const double min_negative_odds = (keys.rows - 1) * __builtin_exp(-2 / inputs.temperature);
  Walk<F> walk(context, graph, keys.feature_count, inputs.walk, min_negative_odds / (1 + min_negative_odds));
  return operand.data ? walk.compute_displacement(x, operand) : walk.compute_transposed_displacement(x);
}

}  // namespace
