// The cross entropy of each query row, with its gradient for the query and for the temperature.
//
// Queries lie along the lanes of a tile and keys down its rows, so no sum or maximum crosses lanes. A query's
// positive is excluded from the sum over its negatives: the loss of a well-trained row then stays exact
// however small it gets. Logits are in base 2.
#pragma once

#include <initializer_list>

#include "loss/walk.h"

namespace {

template <Format F>
class ForwardPass {
 public:
  ForwardPass(Context& context, const LossInputs& inputs, const ForwardOutput& output)
      : inputs_(inputs),
        output_(output),
        n_(inputs.key.rows),
        d_(inputs.key.feature_count),
        log2_logit_scale_(kLog2E / inputs.temperature),
        keys_(prepare_keys(context, {inputs.key})) {
    if (inputs.walk.steps)
      displacement_ = run_walk(context, inputs, keys_.rows, keys_.rows.normalized, keys_.values);
    if (inputs.negatives.data) negatives_ = prepare_keys(context, {inputs.negatives});

    const Index sets = inputs.query.rows / n_;
    const Tiling tiles(n_, kTile, sets % context.thread_count ? context.thread_count : 1);
    rows_per_thread_ = tiles.max_tile_size();
    const Index max_key_count = min(kKeyTile, max(n_, inputs.negatives.rows));
    queries_ = Embedding<F>(context, rows_per_thread_ * context.thread_count, d_);
    logits_ = PerThreadMatrix(context, max_key_count, rows_per_thread_);
    weights_ =
        F == kFp32 ? logits_ : PerThreadMatrix(context, pad_to_lanes(max_key_count) / F, rows_per_thread_);
    weighted_keys_ = PerThreadMatrix(context, rows_per_thread_, d_);
    context.run(sets * tiles.count, [&](Index task, int thread_index) {
      run(task / tiles.count, tiles[task % tiles.count], thread_index);
    });
  }

 private:
  static constexpr Index kKeyTile = kBlockDepth;

  struct Keys {
    Embedding<F> rows;
    Matrix values;
  };

  // For each query of a tile: the sum of 2^(logit - running_max) over its negatives so far, and its positive
  // logit.
  struct SoftmaxState {
    alignas(64) float running_max[kTile], exp_sum[kTile], positive_logit[kTile];
  };

  Keys prepare_keys(Context& context, const RowReader& reader) const {
    const Embedding<F> rows(context, reader);
    return {rows, pack_operand<F>(context, rows.normalized, rows.rows, d_)};
  }

  void run(Index set, Range range, int thread_index) const {
    const Range local{thread_index * rows_per_thread_, thread_index * rows_per_thread_ + range.size()};
    queries_.fill(local.begin, make_query_set_reader(inputs_, set), range);
    SoftmaxState softmax;
    for (Index j = 0; j < range.size(); j += kLanes) {
      vec_at(softmax.running_max + j) =
          splat(log2_logit_scale_ > kMaxUnshiftedLogit ? -log2_logit_scale_ : 0);
      vec_at(softmax.exp_sum + j) = Vec{};
    }

    for (const Keys* keys : {&keys_, &negatives_}) {
      if (!keys->rows.rows) continue;
      const Tiling tiles(keys->rows.rows, kKeyTile);
      for (Index tile = 0; tile < tiles.count; ++tile) {
        const Range key_range = tiles[tile];
        const bool accumulate = tile > 0 || keys != &keys_;
        const Matrix values = keys->values.submatrix(key_range.begin / F, 0);
        keys->rows.compute_products(logits_[thread_index], key_range, queries_, local,
                                    {values, key_range.size() / F, d_});
        for (Index j = 0; j < range.size(); j += kLanes)
          exponentiate_strip(softmax, j, keys->rows, key_range, keys == &keys_ ? range.begin + j : -1,
                             accumulate, thread_index);
        if (output_.query_row_grad)
          matmul<Dot<F>>(weighted_keys_[thread_index], weights_[thread_index], values, range.size(), d_,
                         packed_row_count<F>(min(key_range.end, keys->rows.rows) - key_range.begin),
                         accumulate, keys->rows.make_prefetch_target(tiles[(tile + 1) % tiles.count]));
      }
    }
    for (Index j = 0; j < range.size(); j += kLanes)
      write_outputs(softmax, j, set, range.begin + j, thread_index);
  }

  // Converts the strip of products at column j to weights. `first_positive` indexes its first positive key.
  void exponentiate_strip(SoftmaxState& softmax, Index j, const Embedding<F>& keys, Range key_range,
                          Index first_positive, bool accumulate, int thread_index) const {
    Vec* products = &logits_[thread_index](0, j);
    const Vec scale = queries_.get_strip_scales(thread_index * rows_per_thread_ + j, log2_logit_scale_);
    // kLanes rows of logits, with the positives moved to `positive_logit`.
    const auto logits = [&](Vec(&block)[kLanes], Index i) INLINE_LAMBDA {
      const Index row = key_range.begin + i;
      UNROLLED_FOR (int r = 0; r < kLanes; ++r)
        block[r] = keys.apply_row_scale(products[i + r], row + r) * scale + keys.bias[row + r];
      if (row != first_positive) return;
      Vec diagonal{};
      UNROLLED_FOR (int r = 0; r < kLanes; ++r) {
        diagonal = make_lane_mask(r) ? block[r] : diagonal;
        block[r] = make_lane_mask(r) ? splat(-kInfinity) : block[r];
      }
      vec_at(softmax.positive_logit + j) = diagonal;
    };

    const bool shifted = log2_logit_scale_ > kMaxUnshiftedLogit;
    Vec running_max = vec_at(softmax.running_max + j), exp_sum{}, block[kLanes];
    if (shifted) {
      for (Index i = 0; i < key_range.size(); i += kLanes) {
        logits(block, i);
        UNROLLED_FOR (int r = 0; r < kLanes; ++r) products[i + r] = block[r];
        UNROLLED_FOR (int r = 0; r < kLanes; r += 2)
          running_max = clamp_min(running_max, clamp_min(block[r], block[r + 1]));
      }
      const Vec correction = exp2(vec_at(softmax.running_max + j) - running_max);
      vec_at(softmax.running_max + j) = running_max;
      vec_at(softmax.exp_sum + j) *= correction;
      for (int r = 0; r < kLanes && accumulate && output_.query_row_grad; ++r)
        for (Index column = 0; column < d_ && correction[r] != 1; column += kLanes)
          weighted_keys_[thread_index](j + r, column) *= correction[r];
    }
    const Matrix weights = weights_[thread_index];
    for (Index i = 0; i < key_range.size(); i += kLanes) {
      if (shifted) {
        UNROLLED_FOR (int r = 0; r < kLanes; ++r) block[r] = products[i + r] - running_max;
      } else {
        logits(block, i);
      }
      UNROLLED_FOR (int r = 0; r < kLanes; ++r) block[r] = exp2(block[r]);
      store_rows<F>(weights, i, j, block);
      exp_sum += sum_rows(block);
    }
    vec_at(softmax.exp_sum + j) += exp_sum;
  }

  // Writes the results of the kLanes queries from `row` on.
  void write_outputs(SoftmaxState& softmax, Index j, Index set, Index row, int thread_index) const {
    const Index local = thread_index * rows_per_thread_ + j, count = n_ - row, offset = set * n_ + row;
    const Matrix queries = queries_.normalized.submatrix(local, 0),
                 keys = keys_.rows.normalized.submatrix(row, 0);
    const float inverse_temperature = 1 / inputs_.temperature,
                walk_weight = (1 - inputs_.alpha) * inverse_temperature;

    const Vec exp_sum = vec_at(softmax.exp_sum + j),
              negative_lse = vec_at(softmax.running_max + j) + log2(exp_sum);
    const Vec margin = negative_lse - vec_at(softmax.positive_logit + j);
    Vec loss = kLn2 * softplus2(margin);
    if (displacement_.data)
      loss -= walk_weight * compute_row_dots(queries, displacement_.submatrix(row, 0), d_);
    store(output_.loss + offset, loss, count);
    if (!output_.query_row_grad) return;

    const Vec positive_weight = sigmoid2(margin) * inverse_temperature,
              negative_weight = exp_sum == 0 ? Vec{} : positive_weight / exp_sum;
    const Matrix row_grad = weighted_keys_[thread_index].submatrix(j, 0);
    for (Index column = 0; column < d_; column += kLanes) {
      Vec* rows = &row_grad(0, column);
      UNROLLED_FOR (int i = 0; i < kLanes; ++i)
        rows[i] = negative_weight[i] * rows[i] - positive_weight[i] * keys(i, column);
      if (displacement_.data)
        UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] -= walk_weight * displacement_(row + i, column);
    }
    const Vec radial_grad = write_input_grad(output_.query_row_grad + offset * d_, count, row_grad, queries,
                                             vec_at(queries_.inverse_norm + local), d_);
    store(output_.temperature_row_grad + offset, -inverse_temperature * radial_grad, count);
    store(output_.lse + offset, negative_lse, count);
  }

  const LossInputs& inputs_;
  const ForwardOutput& output_;
  const Index n_, d_;
  const float log2_logit_scale_;
  Keys keys_, negatives_;
  Matrix displacement_;
  Index rows_per_thread_;  // each thread has this many rows of `queries_`
  Embedding<F> queries_;
  PerThreadMatrix logits_, weights_, weighted_keys_;
};

}  // namespace
