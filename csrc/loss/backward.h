// The gradient for keys and negatives, (P - T)^T (w Q) / tau. Keys lie along the lanes of a tile.
#pragma once

#include "loss/walk.h"

namespace {

template <Format F>
class KeyBackwardPass {
 public:
  // `negative_lse` is the base-2 log-sum-exp over all keys but a row's positive, from the forward pass.
  KeyBackwardPass(Context& context, const LossInputs& inputs, const float* weights, const float* negative_lse)
      : context_(context),
        inputs_(inputs),
        n_(inputs.key.rows),
        d_(inputs.key.feature_count),
        sets_(inputs.query.rows / n_),
        log2_logit_scale_(kLog2E / inputs.temperature),
        keys_(context, {inputs.key}),
        queries_(context, sets_ * pad_to_lanes(n_), d_),
        weighted_queries_(context.allocate_matrix(sets_ * pad_to_lanes(n_) / F, d_)),
        positive_grads_(context.allocate_matrix(n_, d_)),
        logits_(context, min(n_, kBlockDepth), kTile),
        weights_(F == kFp32 ? logits_ : PerThreadMatrix(context, kBlockDepth / F, kTile)),
        key_grads_(context, kTile, d_) {
    const Matrix weighted = inputs.walk.steps ? context.allocate_matrix(n_, d_) : Matrix{};
    context.run_tiles(n_, [&](Range rows, int) {
      for (Index set = 0; set < sets_; ++set)
        for (Index row = rows.begin; row < rows.end; row += kLanes)
          weight_queries(set, row, weights, negative_lse, weighted);
    });
    if (weighted.data) displacement_ = run_walk(context, inputs, keys_, weighted);
  }

  void write_grads(float* key_gradient, float* negative_gradient) const {
    context_.run_tiles(n_,
                       [&](Range range, int thread_index) { run(keys_, range, key_gradient, thread_index); });
    if (!inputs_.negatives.data) return;
    const Embedding<F> negatives(context_, {inputs_.negatives});
    context_.run_tiles(negatives.rows, [&](Range range, int thread_index) {
      run(negatives, range, negative_gradient, thread_index);
    });
  }

 private:
  // Normalizes kLanes queries, and scales each by weight * (1 - p_positive) / temperature.
  void weight_queries(Index set, Index row, const float* weights, const float* all_negative_lse,
                      Matrix weighted) const {
    const Index local = set * pad_to_lanes(n_) + row, offset = set * n_ + row;
    queries_.fill(local, make_query_set_reader(inputs_, set), {row, row + kLanes});

    const Vec negative_lse = load(all_negative_lse + offset, n_ - row);
    const Vec positive_logit = log2_logit_scale_ * compute_row_dots(queries_.normalized.submatrix(local, 0),
                                                                    keys_.normalized.submatrix(row, 0), d_);
    const Vec weight = load(weights + offset, n_ - row) / float(inputs_.temperature);
    const Vec negative_weight = weight * sigmoid2(negative_lse - positive_logit);
    vec_at(queries_.bias + local) = -negative_lse;
    for (Index column = 0; column < d_; column += kLanes) {
      Vec block[kLanes];
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        const Vec query = queries_.normalized(local + i, column);
        block[i] = negative_weight[i] * query;
        positive_grads_(row + i, column) = (set ? positive_grads_(row + i, column) : Vec{}) + block[i];
        if (weighted.data)
          weighted(row + i, column) = (set ? weighted(row + i, column) : Vec{}) + weight[i] * query;
      }
      store_rows<F>(weighted_queries_, local, column, block);
    }
  }

  void run(const Embedding<F>& keys, Range range, float* gradient, int thread_index) const {
    const bool has_positives = &keys == &keys_;
    const Matrix logits = logits_[thread_index], weights = weights_[thread_index],
                 key_grads = key_grads_[thread_index];
    const Tiling tiles(n_, kBlockDepth);
    for (Index task = 0; task < sets_ * tiles.count; ++task) {
      const Range rows = tiles[task % tiles.count];
      const Index first = task / tiles.count * pad_to_lanes(n_) + rows.begin;
      queries_.compute_products(logits, {first, first + rows.size()}, keys, range);
      for (Index j = 0; j < range.size(); j += kLanes) {
        const Vec scale = keys.get_strip_scales(range.begin + j, log2_logit_scale_);
        for (Index i = 0; i < rows.size(); i += kLanes) {
          const Vec* source = &logits(i, j);
          Vec block[kLanes];
          UNROLLED_FOR (int r = 0; r < kLanes; ++r)
            block[r] = exp2(clamp_max(
                queries_.apply_row_scale(source[r], first + i + r) * scale + queries_.bias[first + i + r],
                Vec{}));
          if (has_positives && rows.begin + i == range.begin + j)
            UNROLLED_FOR (int r = 0; r < kLanes; ++r) block[r] = make_lane_mask(r) ? Vec{} : block[r];
          store_rows<F>(weights, i, j, block);
        }
      }
      matmul<Dot<F>>(key_grads, weights, weighted_queries_.submatrix(first / F, 0), range.size(), d_,
                     rows.size() / F, task > 0);
    }

    const float walk_weight = 1 - inputs_.alpha;
    for (Index j = 0; j < range.size(); j += kLanes) {
      const Index row = range.begin + j;
      for (Index column = 0; column < d_ && has_positives; column += kLanes)
        for (int i = 0; i < kLanes; ++i)
          key_grads(j + i, column) -=
              positive_grads_(row + i, column) +
              (displacement_.data ? walk_weight * displacement_(row + i, column) : Vec{});
      write_input_grad(gradient + row * d_, keys.rows - row, key_grads.submatrix(j, 0),
                       keys.normalized.submatrix(row, 0), vec_at(keys.inverse_norm + row), d_);
    }
  }

  Context& context_;
  const LossInputs& inputs_;
  const Index n_, d_, sets_;
  const float log2_logit_scale_;
  const Embedding<F> keys_, queries_;
  const Matrix weighted_queries_, positive_grads_;  // the second is the first summed over query sets
  const PerThreadMatrix logits_, weights_, key_grads_;
  Matrix displacement_;
};

}  // namespace
