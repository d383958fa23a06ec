// The heat kernel without its negligible weights, in compressed sparse rows.
//
// Each tile drops, from each of its rows and columns, a mass of at most
//     relative_tolerance * (that row's mass in the tile) + absolute_tolerance * (tile size / n).
// Summed over the tiles, a row loses at most relative_tolerance of its mass plus absolute_tolerance. The
// bound is checked on the computed weights, and the stored matrix is symmetric.
#pragma once

#include "loss/heat_kernel.h"

namespace {

struct DropTolerance {
  float relative, absolute;
};

// For each 8-bit mask, the positions of its set bits, one per byte, and their count.
struct BitPositionTable {
  std::uint64_t positions[256] = {};
  std::uint8_t counts[256] = {};
  constexpr BitPositionTable() {
    for (int mask = 0; mask < 256; ++mask)
      for (std::uint64_t bit = 0; bit < 8; ++bit)
        if (mask >> bit & 1) positions[mask] |= bit << 8 * counts[mask]++;
  }
};
constexpr BitPositionTable kBitPositions;

template <Format F>
class SparseAffinity {
 public:
  // A weight takes a float and a one-byte column index within its tile.
  static constexpr Index kBytesPerWeight = 5;

  SparseAffinity(Context& context, const HeatKernel<F>& heat, DropTolerance tolerance)
      : context_(context),
        heat_(heat),
        n_(heat.n),
        tolerance_(tolerance),
        tiles_(n_, kSparseTile),
        scratch_(context, tiles_.max_tile_size(), 2 * tiles_.max_tile_size()) {}

  // The bytes that build() allocates besides the weights.
  double get_index_bytes() const { return 9.0 * tiles_.count * pad_to_lanes(n_); }

  // Estimates the fraction of stored weights from a few strips.
  double estimate_density() const {
    constexpr Index kMaxSampleCount = 8;
    const Index sample_count = min(kMaxSampleCount, ceil_div(n_, 128));
    float densities[kMaxSampleCount];
    context_.run(sample_count, [&](Index sample, int thread_index) {
      // Multiples of the golden ratio spread the samples over both axes, also where the rows are sorted.
      const Index column = (2 * sample + 1) * tiles_.strips / (2 * sample_count) * kLanes;
      const Range rows = tiles_[sample * 618 % 1000 * tiles_.count / 1000];
      const Matrix weights = scratch_[thread_index];
      alignas(64) float sums[kLanes] = {};
      heat_.template compute_tile<kFp32>(rows, {column, column + kLanes}, thread_index, {weights, sums});
      const Vec threshold = find_thresholds(&weights(0, 0), rows.size(), vec_at(sums));
      Index count = 0;
      for (Index i = 0; i < rows.size(); ++i)
        count += __builtin_popcount(compare_greater_bitmask(weights(i, 0), threshold));
      densities[sample] = float(count) / (rows.size() * kLanes);
    });
    double total = 0;
    for (Index sample = 0; sample < sample_count; ++sample) total += densities[sample];
    return total / sample_count;
  }

  // Stores the weights, and returns the row sums of all weights. Returns null if more than `capacity` remain.
  float* build(Index capacity) {
    const Index size = pad_to_lanes(n_);
    capacity_ = min(capacity, UINT32_MAX);
    values_ = context_.allocate_floats(capacity_);
    columns_ = context_.allocate<std::uint8_t>(capacity_);
    row_offsets_ = context_.allocate<std::uint32_t>(tiles_.count * size);
    row_lengths_ = context_.allocate<std::uint8_t>(tiles_.count * size);
    float* const sums = context_.allocate_zeros(tiles_.count * size);
    context_.run_triangle(tiles_.count, [&](Index i, Index j, int thread_index) {
      if (__atomic_load_n(&weight_count_, __ATOMIC_RELAXED) > capacity_) return;
      build_tile_pair(i, j, sums + j * size + tiles_[i].begin, sums + i * size + tiles_[j].begin,
                      thread_index);
    });
    return weight_count_ > capacity_ ? nullptr : sum_partial_sums(sums, tiles_.count, size);
  }

  // Operands are split into panels of at most kPanelStrips strips. The rows of a panel are contiguous.
  float* allocate_operand(Index feature_count) const {
    return context_.allocate_floats(pad_to_lanes(n_) * pad_to_lanes(feature_count));
  }

  // Writes `rows` of x + offset into an operand. `offset` may be absent.
  void pack_operand_rows(float* operand, Range rows, Matrix x, Matrix offset, Index feature_count) const {
    const Tiling panels(feature_count, kPanelStrips * kLanes);
    for (Index panel = 0; panel < panels.count; ++panel) {
      const Range features = panels[panel];
      float* const target = operand + features.begin * pad_to_lanes(n_);
      for (Index row = rows.begin; row < rows.end; row += kLanes) {
        for (Index column = features.begin; column < features.end; column += kLanes) {
          float* const block = target + row * features.size() + column - features.begin;
          const Vec *values = &x(row, column), *offsets = offset.data ? &offset(row, column) : nullptr;
          UNROLLED_FOR (int i = 0; i < kLanes; ++i)
            vec_at(block + i * features.size()) = offsets ? values[i] + offsets[i] : values[i];
        }
      }
    }
  }

  // Writes `rows` of the product with an operand. There are at most kTile of them.
  void multiply(Matrix product, Range rows, const float* operand, Index feature_count) const {
    const Tiling panels(feature_count, kPanelStrips * kLanes);
    for (Index panel = 0; panel < panels.count; ++panel) {
      const Range features = panels[panel];
      multiply_panel<kPanelStrips>(product.submatrix(0, features.begin), rows,
                                   operand + features.begin * pad_to_lanes(n_), features.size() / kLanes);
    }
  }

 private:
  // Eight accumulators cover the latency of two FMA units. One tile's rows of a panel are reused from the L1
  // cache.
  static constexpr int kPanelStrips = 8;
  static constexpr Index kSparseTile = 128;

  // For each lane of a strip, a threshold such that the weights up to it sum to at most the tolerance.
  Vec find_thresholds(const Vec* weights, Index count, Vec sums) const {
    const Vec budget = tolerance_.relative * sums + tolerance_.absolute * count / pad_to_lanes(n_);
    Vec threshold = budget / float(count);  // holds for any weights; a bisection of its logarithm follows
    for (const float factor : {16.f, 4.f, 2.f}) {
      const Vec candidate = threshold * factor;
      Vec dropped[4] = {};
      for (Index i = 0; i < count; i += 4)
        UNROLLED_FOR (int r = 0; r < 4; ++r)
          dropped[r] += (Vec)((weights[i + r] <= candidate) & (IntVec)weights[i + r]);
      threshold = dropped[0] + dropped[1] + dropped[2] + dropped[3] <= budget ? candidate : threshold;
    }
    return threshold;
  }

  void build_tile_pair(Index row_tile, Index column_tile, float* row_sums, float* column_sums,
                       int thread_index) {
    const Range rows = tiles_[row_tile], columns = tiles_[column_tile];
    const bool is_diagonal = row_tile == column_tile;
    const Matrix weights = scratch_[thread_index];
    const Matrix mirror = is_diagonal ? weights : weights.submatrix(0, tiles_.max_tile_size());
    if (is_diagonal)
      heat_.compute_diagonal_tile(rows, thread_index, {weights, column_sums});
    else
      heat_.template compute_tile<kFp32>(rows, columns, thread_index, {weights, column_sums},
                                         {mirror, row_sums});

    alignas(64) float row_thresholds[kSparseTile], column_thresholds[kSparseTile];
    for (Index j = 0; j < columns.size(); j += kLanes)
      vec_at(column_thresholds + j) = find_thresholds(&weights(0, j), rows.size(), vec_at(column_sums + j));
    if (is_diagonal) return compress(weights, rows, column_tile, column_thresholds, column_thresholds);
    for (Index i = 0; i < rows.size(); i += kLanes)
      vec_at(row_thresholds + i) = find_thresholds(&mirror(0, i), columns.size(), vec_at(row_sums + i));
    compress(weights, rows, column_tile, row_thresholds, column_thresholds);
    compress(mirror, columns, row_tile, column_thresholds, row_thresholds);
  }

  // Stores the weights of a tile that exceed the threshold of their row or of their column.
  void compress(Matrix weights, Range rows, Index column_tile, const float* row_thresholds,
                float* column_thresholds) {
    const Index column_count = tiles_[column_tile].size();
    std::uint8_t* const lengths = row_lengths_ + column_tile * pad_to_lanes(n_) + rows.begin;
    std::uint32_t* const offsets = row_offsets_ + column_tile * pad_to_lanes(n_) + rows.begin;
    std::uint8_t columns[kSparseTile * kSparseTile + sizeof(std::uint64_t)];
    Index count = 0;
    for (Index i = 0; i < rows.size(); ++i) {
      const Index row_begin = count;
      const Vec row_threshold = splat(row_thresholds[i]);
      const float* source = weights.address(i, 0);
      for (Index j = 0; j < column_count; j += kLanes, source += weights.stride) {
        const unsigned mask = compare_greater_bitmask(
            *reinterpret_cast<const Vec*>(source), clamp_max(vec_at(column_thresholds + j), row_threshold));
        UNROLLED_FOR (int lane = 0; lane < kLanes; lane += 8) {
          const unsigned byte = mask >> lane & 255;
          const std::uint64_t positions = kBitPositions.positions[byte] + (j + lane) * 0x0101010101010101u;
          std::memcpy(columns + count, &positions, sizeof(positions));
          count += kBitPositions.counts[byte];
        }
      }
      lengths[i] = count - row_begin;
    }

    // The position in the pool depends on thread timing. No result depends on the position.
    const Index first = __atomic_fetch_add(&weight_count_, count, __ATOMIC_RELAXED);
    if (first + count > capacity_) return;
    std::memcpy(columns_ + first, columns, count);
    float* const values = values_ + first;
    for (Index i = 0, k = 0; i < rows.size(); ++i) {
      offsets[i] = first + k;
      for (const Index end = k + lengths[i]; k < end; ++k) values[k] = weights.entry(i, columns[k]);
    }
  }

  template <int Strips>
  void multiply_panel(Matrix product, Range rows, const float* panel, Index strip_count) const {
    if constexpr (Strips > 1)
      if (strip_count < Strips) return multiply_panel<Strips - 1>(product, rows, panel, strip_count);

    Vec row_sums[kTile][Strips];
    std::memset(row_sums, 0, rows.size() * sizeof(row_sums[0]));
    for (Index tile = 0; tile < tiles_.count; ++tile) {
      const auto* source = reinterpret_cast<const Vec(*)[Strips]>(panel) + tiles_[tile].begin;
      const auto* next_source = source + tiles_[tile].size();
      const Index first = tile * pad_to_lanes(n_) + rows.begin;
      for (Index i = 0; i < rows.size(); ++i) {
        // Rows are read in random order, which the hardware prefetcher does not follow.
        for (int s = 0; s < Strips && i < kSparseTile; s += 64 / sizeof(Vec))
          __builtin_prefetch(next_source[i] + s, 0, 2);
        const Index length = row_lengths_[first + i];
        const float* values = values_ + row_offsets_[first + i];
        const std::uint8_t* columns = columns_ + row_offsets_[first + i];
        Vec sums[Strips];
        UNROLLED_FOR (int s = 0; s < Strips; ++s) sums[s] = row_sums[i][s];
        for (Index k = 0; k < length; ++k) {
          const Vec weight = splat(values[k]), *row = source[columns[k]];
          UNROLLED_FOR (int s = 0; s < Strips; ++s) sums[s] += weight * row[s];
        }
        UNROLLED_FOR (int s = 0; s < Strips; ++s) row_sums[i][s] = sums[s];
      }
    }
    for (int s = 0; s < Strips; ++s) {
      Vec* target = &product(rows.begin, s * kLanes);
      for (Index i = 0; i < rows.size(); ++i) target[i] = row_sums[i][s];
    }
  }

  Context& context_;
  const HeatKernel<F>& heat_;
  const Index n_;
  const DropTolerance tolerance_;
  const Tiling tiles_;
  const PerThreadMatrix scratch_;
  Index capacity_ = 0, weight_count_ = 0;
  float* values_ = nullptr;
  std::uint8_t* columns_ = nullptr;
  // For each column tile and row: where that row's weights start in the pool, and how many there are.
  std::uint32_t* row_offsets_ = nullptr;
  std::uint8_t* row_lengths_ = nullptr;
};

}  // namespace
