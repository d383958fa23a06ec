// Selection of the k largest of a stream of scores, by vectorized rank counting.
#pragma once

#include "common/vec.h"

namespace {

// Candidates in the order of their arrival, except that compaction sorts them stably.
struct TopKSelector {
  Index k, size;
  float threshold;  // a new score must exceed it
  float* scores;    // get_capacity(k) of them
  Index* indices;

  static constexpr Index get_limit(Index k) { return pad_to_lanes(2 * k + 8); }
  static constexpr Index get_capacity(Index k) { return get_limit(k) + 2 * kLanes; }

  // Raises the threshold to below the k-th largest of get_limit(k) interleaved maxima of `row`, which at
  // least k of its scores reach. About 1.4 k of them then pass.
  void estimate_threshold(float* row, Index count, float* maxima) {
    const Index group_count = get_limit(k);
    if (count < 2 * group_count) return;
    for (Index group = 0; group < group_count; group += kLanes) {
      Vec best = splat(-kInfinity);
      for (Index i = group; i < count; i += group_count) best = clamp_min(best, vec_at(row + i));
      vec_at(maxima + group) = best;
    }
    Vec lowest = splat(kInfinity);
    for (Index group = 0; group < group_count; group += kLanes) {
      const Vec candidates = vec_at(maxima + group);
      IntVec ranks = {};
      for (Index i = 0; i < group_count; ++i) ranks -= maxima[i] > candidates;
      lowest = ranks < static_cast<int>(k) ? clamp_max(lowest, candidates) : lowest;
    }
    float bound = kInfinity;
    UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) bound = lowest[lane] < bound ? lowest[lane] : bound;
    threshold = bound - (1e-6f * __builtin_fabsf(bound) + 1e-30f);
  }

  // `row` is aligned, and padded with -infinity to whole panels. `spare` has the same capacity.
  void push(float* row, Index count, Index first_index, TopKSelector& spare) {
    for (Index i = 0; i < count; i += kLanes) {
      unsigned passed = compare_greater_bitmask(vec_at(row + i), threshold);
      if (!passed) continue;
      for (; passed; passed &= passed - 1) {
        const Index column = i + __builtin_ctz(passed);
        scores[size] = row[column];
        indices[size++] = first_index + column;
      }
      if (size >= get_limit(k)) compact(spare);
    }
  }

  // Keeps the k largest candidates, in descending order.
  void compact(TopKSelector& spare) {
    store(scores + size, splat(-kInfinity), kLanes);
    for (Index first = 0; first < size; first += kLanes) {
      const Vec candidates = vec_at(scores + first);
      const Index end = min(first + kLanes, size);
      IntVec ranks = {};
      for (Index i = 0; i < first; ++i) ranks -= scores[i] >= candidates;
      IntVec is_later = ~IntVec{};
      for (Index i = first; i < end; ++i) {
        is_later &= ~make_lane_mask(i - first);
        ranks -= (scores[i] > candidates) | ((scores[i] == candidates) & is_later);
      }
      for (Index i = end; i < size; ++i) ranks -= scores[i] > candidates;
      for (Index i = first; i < end; ++i) {
        spare.scores[ranks[i - first]] = scores[i];
        spare.indices[ranks[i - first]] = indices[i];
      }
    }
    size = min(size, k);
    std::memcpy(scores, spare.scores, size * sizeof(float));
    std::memcpy(indices, spare.indices, size * sizeof(Index));
    if (size == k) threshold = scores[k - 1];
  }
};

}  // namespace
