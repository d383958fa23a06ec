// The row-wise operations, compiled once for each instruction set.
#include "rows/rows.h"

#include "common/parallel.h"

namespace {

using Index = std::int64_t;

// Calls body(row) for each row, on one thread unless the rows hold enough values. Denormals are not flushed,
// since the values may be raw data in any unit.
template <class Body>
void for_each_row(Index row_count, Index values_per_row, int thread_count, const Body& body) {
  constexpr Index kMinThreadedValues = 1 << 16;
  const auto run_rows = [&](int thread, int team_size) {
    const Index end = row_count * (thread + 1) / team_size;
    for (Index row = row_count * thread / team_size; row < end; ++row) body(row);
  };
  static std::atomic<Index> previous_work{0};
  run_on_team(
      row_count * values_per_row < kMinThreadedValues ? 1 : thread_count,
      [](const void* data, int thread, int team_size) {
        (*static_cast<decltype(&run_rows)>(data))(thread, team_size);
      },
      &run_rows, previous_work);
}

// NaN passes through.
template <class T>
T clamp(T x, T low, T high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

template <class Source, bool ApplySqrt>
void scale_row(const ColumnScaling args, Index row) {
  const Source* const source = static_cast<const Source*>(args.source) + row * args.feature_count;
  float* const target = args.target + row * args.feature_count;
#pragma omp simd
  for (Index i = 0; i < args.feature_count; ++i) {
    const double x = clamp<double>(source[i], args.low[i], args.high[i]);
    const double scaled = ((ApplySqrt ? __builtin_sqrt(x) : x) - args.center[i]) * args.scale[i];
    target[i] = clamp<double>(scaled, -args.max_abs, args.max_abs);
  }
}

void scale_columns(const ColumnScaling& args, int thread_count) {
  const auto scale = args.is_double ? (args.apply_sqrt ? scale_row<double, true> : scale_row<double, false>)
                                    : (args.apply_sqrt ? scale_row<float, true> : scale_row<float, false>);
  for_each_row(args.row_count, args.feature_count, thread_count, [&](Index row) { scale(args, row); });
}

void concatenate_scaled(const Concatenation& args, int thread_count) {
  Index total_feature_count = 0;
  for (Index i = 0; i < args.block_count; ++i) total_feature_count += args.blocks[i].feature_count;
  for_each_row(args.row_count, total_feature_count, thread_count, [&](Index row) {
    float* target = args.target + row * total_feature_count;
    for (Index index = 0; index < args.block_count; ++index) {
      const ScaledBlock block = args.blocks[index];
      const float* const source = block.source + row * block.feature_count;
#pragma omp simd
      for (Index i = 0; i < block.feature_count; ++i) target[i] = source[i] * block.scale;
      target += block.feature_count;
    }
  });
}

void compute_votes(const NeighborVote& args, int thread_count) {
  const Index neighbor_count = args.neighbor_count, cluster_count = args.cluster_count;
  for_each_row(args.row_count, neighbor_count * (cluster_count + 16), thread_count, [&](Index row) {
    const float* const distances = args.distances + row * neighbor_count;
    const float offset = 1e-3f * distances[neighbor_count - 1] + 1e-6f;
    double* const votes = args.probabilities + row * cluster_count;
    for (Index i = 0; i < cluster_count; ++i) votes[i] = 0;
    for (Index rank = 0; rank < neighbor_count; ++rank) {
      // Relative to the nearest neighbor's weight, which is the largest.
      const double weight =
          args.bandwidth > 0
              ? __builtin_expf((distances[0] - distances[rank]) / args.bandwidth)
              : __builtin_powf((distances[0] + offset) / (distances[rank] + offset), args.exponent);
      const float* const memberships =
          args.memberships + args.indices[row * neighbor_count + rank] * cluster_count;
#pragma omp simd
      for (Index i = 0; i < cluster_count; ++i) votes[i] += weight * memberships[i];
    }
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (Index i = 0; i < cluster_count; ++i) total += votes[i];
#pragma omp simd
    for (Index i = 0; i < cluster_count; ++i) votes[i] /= total;
  });
}

template <class Term>
float sum_terms(Index count, const Term& term) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < count; ++i) sum += term(i);
  return sum;
}

// A zero row gets 0, and so has a cosine and a gradient of 0.
float compute_inverse_norm(const float* x, Index count) {
  const float squared_norm = sum_terms(count, [&](Index i) { return x[i] * x[i]; });
  return squared_norm == 0 ? 0 : 1 / __builtin_sqrtf(squared_norm);
}

void compute_row_errors(const RowErrors& args, int thread_count) {
  const Index count = args.feature_count;
  for_each_row(args.row_count, count, thread_count, [&](Index row) {
    const float *const x = args.x + row * count, *const target = args.target + row * count;
    // The error's gradient is x_factor * x - target_factor * target.
    float error, x_factor = 2.f / count, target_factor = x_factor;
    if (args.is_cosine) {
      const float inverse_norm = compute_inverse_norm(x, count),
                  inverse_norms = inverse_norm * compute_inverse_norm(target, count);
      const float cosine = sum_terms(count, [&](Index i) { return x[i] * target[i]; }) * inverse_norms;
      error = 2 - 2 * cosine;
      x_factor = 2 * cosine * inverse_norm * inverse_norm;
      target_factor = 2 * inverse_norms;
    } else {
      error = sum_terms(count, [&](Index i) { return (x[i] - target[i]) * (x[i] - target[i]); }) / count;
    }
    if (!args.grad_errors) {
      args.result[row] = error;
      return;
    }
    const float weight = args.grad_errors[row];
    float* const grad = args.result + row * count;
#pragma omp simd
    for (Index i = 0; i < count; ++i) grad[i] = weight * (x_factor * x[i] - target_factor * target[i]);
  });
}

}  // namespace

const RowKernels ISA::row_kernels = {::scale_columns, ::concatenate_scaled, ::compute_votes,
                                     ::compute_row_errors};
