// Two passes over the tiles of the score matrix. The first accumulates the softmax of its rows and columns,
// and stores the tiles. The second converts each tile to its gradient, and multiplies that by the embeddings
// on both sides: three matrix products in all, or one and a half where the scores are symmetric.
//
// Queries lie along the lanes of a tile and keys down its rows. Logits are in base 2. Without labels, a row's
// positive is excluded from its sum, which keeps the small loss and gradient of a well-trained row exact.
#pragma once

#include "loss/contrastive.h"
#include "loss/embedding.h"
#include "loss/tile_reduction.h"

namespace {

// Score tiles beyond this budget are recomputed in the second pass. It holds 8192 x 8192 scores.
constexpr Index kMaxScoreCacheBytes = 272 << 20;

template <Format F>
class ContrastivePass {
 public:
  ContrastivePass(Context& context, const ContrastiveInputs& inputs, const ContrastiveOutput& output)
      : context_(context),
        inputs_(inputs),
        output_(output),
        n_(inputs.query.rows),
        d_(inputs.query.feature_count),
        log2_logit_scale_(kLog2E * inputs.logit_scale),
        uses_running_max_(log2_logit_scale_ > kMaxUnshiftedLogit),
        excludes_self_(!inputs.key.data),
        queries_(make_side(inputs.query, true, output.query_grad || output.logit_scale_grad)),
        keys_(excludes_self_ ? queries_ : make_side(inputs.key, inputs.symmetric, output.key_grad)),
        negatives_(inputs.negatives.data ? make_side(inputs.negatives, false, output.negatives_grad)
                                         : Side{}),
        tiles_(context, kTile, kTile),
        operands_(context, kTile / F, kTile) {
    if (!inputs.labels) return;
    labels_ = context.allocate_zeros(pad_to_lanes(n_));
    std::memcpy(labels_, inputs.labels, n_ * sizeof(*inputs.labels));
  }

  void run() {
    Index cache_bytes = kMaxScoreCacheBytes;
    const Block key_block = inputs_.batch_negatives ? make_block(keys_, cache_bytes) : Block{};
    const Block negative_block = inputs_.negatives.data ? make_block(negatives_, cache_bytes) : Block{};
    has_unscaled_grad_ = key_block.is_single_pass || negative_block.is_single_pass;

    for (const Block* block : {&key_block, &negative_block})
      run_block(*block, &ContrastivePass::accumulate_softmax);
    for (Index row = 0; !inputs_.batch_negatives && row < n_; row += kLanes)
      vec_at(queries_.positive_cosine_sum + row) = compute_row_dots(
          queries_.embedding.normalized.submatrix(row, 0), keys_.embedding.normalized.submatrix(row, 0), d_);
    write_losses();
    if (has_unscaled_grad_ || !inputs_.batch_negatives)
      finish_single_pass_grads(!inputs_.batch_negatives || key_block.is_single_pass);

    if (!negative_block.is_single_pass) run_block(negative_block, &ContrastivePass::accumulate_grads);
    // With symmetric scores, the query gradient counts each score of the key block twice.
    const bool counts_twice = excludes_self_ && output_.logit_scale_grad;
    const double negatives_part = counts_twice && negative_block.keys ? write_grad(queries_, nullptr) : 0;
    if (!key_block.is_single_pass) run_block(key_block, &ContrastivePass::accumulate_grads);

    const double radial_sum = write_grad(queries_, output_.query_grad);
    if (output_.logit_scale_grad)
      *output_.logit_scale_grad = counts_twice ? (radial_sum + negatives_part) / 2 : radial_sum;
    if (output_.key_grad) write_grad(keys_, output_.key_grad);
    if (output_.negatives_grad) write_grad(negatives_, output_.negatives_grad);
  }

 private:
  // The queries, the keys or the negatives.
  struct Side {
    Embedding<F> embedding;
    Matrix operand;  // the normalized rows
    Matrix grad;     // for the normalized rows, divided by logit_scale; absent if not needed
    // Per row, and null if the rows have no softmax. A score's gradient is the sum, over its two sides, of
    // softmax_weight * 2^(logit - running_max), less positive_weight for a positive.
    float *running_max = nullptr, *exp_sum = nullptr, *positive_cosine_sum = nullptr;
    float *softmax_weight = nullptr, *positive_weight = nullptr;
  };

  // The scores of the queries against one side, and the storage for `cached_tile_count` of their tiles.
  struct Block {
    const Side* keys = nullptr;
    TileGrid grid;
    // Keys without a softmax and a gradient need no second pass. The first accumulates the query gradient,
    // up to a factor for each row.
    bool is_single_pass = false;
    float* cache = nullptr;
    Index cached_tile_count = 0;
  };

  struct Tile {
    const Side& keys;
    Range query_range, key_range;
    bool has_positives, is_single_pass;
    bool is_diagonal;  // of symmetric scores: it is its own transpose
    Matrix cache;      // exponentials, or logits with a running maximum; absent if the tile is not stored
  };

  Side make_side(const InputMatrix& input, bool has_softmax, bool needs_grad) const {
    Side side{Embedding<F>(context_, {input})};
    side.operand = pack_operand<F>(context_, side.embedding.normalized, input.rows, d_);
    if (needs_grad) side.grad = context_.allocate_zero_matrix(input.rows, d_);
    if (!has_softmax) return side;
    for (float** values : {&side.running_max, &side.exp_sum, &side.positive_cosine_sum, &side.softmax_weight,
                           &side.positive_weight})
      *values = context_.allocate_zeros(pad_to_lanes(n_));
    for (Index i = 0; uses_running_max_ && i < pad_to_lanes(n_); ++i)
      side.running_max[i] = -log2_logit_scale_;
    return side;
  }

  Block make_block(const Side& keys, Index& cache_bytes) const {
    const TileGrid grid = excludes_self_ && &keys == &keys_
                              ? TileGrid::make_triangular(n_, context_.thread_count)
                              : TileGrid::make_rectangular(n_, keys.embedding.rows, context_.thread_count);
    if (!queries_.grad.data && !keys.grad.data) return {&keys, grid};
    if (!keys.exp_sum && !keys.grad.data && !(labels_ && &keys == &keys_)) return {&keys, grid, true};
    const Index tile_bytes = grid.max_tile_area() * sizeof(float);
    const Index count = min(grid.tile_count() / (inputs_.partial_cache ? 2 : 1), cache_bytes / tile_bytes);
    cache_bytes -= count * tile_bytes;
    return {&keys, grid, false, context_.allocate_floats(count * grid.max_tile_area()), count};
  }

  void run_block(const Block& block, void (ContrastivePass::*process_tile)(const Tile&, int) const) const {
    if (!block.keys) return;
    block.grid.run(context_, [&](Range query_range, Range key_range, Index tile_index, int thread_index) {
      // The stored tiles are evenly spaced, so that all threads recompute the same number.
      const Index slot = tile_index * block.cached_tile_count / block.grid.tile_count();
      const bool is_cached = (tile_index + 1) * block.cached_tile_count / block.grid.tile_count() > slot;
      const Tile tile{
          .keys = *block.keys,
          .query_range = query_range,
          .key_range = key_range,
          .has_positives = block.keys == &keys_,
          .is_single_pass = block.is_single_pass,
          .is_diagonal = block.grid.is_triangular && query_range.begin == key_range.begin,
          .cache = {is_cached ? block.cache + slot * block.grid.max_tile_area() : nullptr,
                    key_range.size() * kLanes},
      };
      (this->*process_tile)(tile, thread_index);
    });
  }

  // Calls body(entry, query_index, key_index) for each positive of the tile, where there are no labels.
  template <class Body>
  void for_each_positive(const Tile& tile, Matrix values, const Body& body) const {
    if (labels_ || !tile.has_positives) return;
    for (Index query = tile.query_range.begin; query < min(tile.query_range.end, n_); ++query) {
      const Index key = !excludes_self_ ? query : query < n_ / 2 ? query + n_ / 2 : query - n_ / 2;
      if (key >= tile.key_range.begin && key < tile.key_range.end)
        body(values.entry(key - tile.key_range.begin, query - tile.query_range.begin), query, key);
    }
  }

  static void fill_self_pairs(const Tile& tile, Matrix values, float value) {
    for (Index i = 0; tile.is_diagonal && i < tile.key_range.size(); ++i) values.entry(i, i) = value;
  }

  void compute_cosines(const Tile& tile, Matrix cosines) const {
    const Embedding<F>&keys = tile.keys.embedding, &queries = queries_.embedding;
    if (tile.is_diagonal)
      keys.compute_symmetric_products(cosines, tile.key_range);
    else
      keys.compute_products(cosines, tile.key_range, queries, tile.query_range);
    if constexpr (F == kBf16) {
      for (Index j = 0; j < tile.query_range.size(); j += kLanes) {
        const Vec scales = queries.get_strip_scales(tile.query_range.begin + j, 1);
        for (Index i = 0; i < tile.key_range.size(); ++i)
          cosines(i, j) = keys.apply_row_scale(cosines(i, j), tile.key_range.begin + i) * scales;
      }
    }
  }

  // Sets the entries that no softmax sums to -infinity.
  void mask_cosines(const Tile& tile, Matrix cosines) const {
    for_each_positive(tile, cosines, [](float& cosine, Index, Index) { cosine = -kInfinity; });
    fill_self_pairs(tile, cosines, -kInfinity);
    for (Index key = tile.keys.embedding.rows; key < tile.key_range.end; ++key)
      for (Index j = 0; j < tile.query_range.size(); j += kLanes)
        cosines(key - tile.key_range.begin, j) = splat(-kInfinity);
    for (Index query = n_; query < tile.query_range.end; ++query)
      for (Index i = 0; i < tile.key_range.size(); ++i)
        cosines.entry(i, query - tile.query_range.begin) = -kInfinity;
  }

  // Selects `values` in the lanes whose label equals `label`. Labels are integers stored as raw bits.
  static INLINE Vec select_positives(Vec values, const float* lane_labels, const float* label) {
    return *reinterpret_cast<const IntVec*>(lane_labels) == (IntVec)splat(*label) ? values : Vec{};
  }

  void accumulate_positives(const Tile& tile, Matrix cosines, bool updates_keys) const {
    for_each_positive(tile, cosines, [&](float cosine, Index query, Index key) {
      queries_.positive_cosine_sum[query] = cosine;
      if (updates_keys) tile.keys.positive_cosine_sum[key] = cosine;
    });
    if (!labels_ || !tile.has_positives) return;
    fill_self_pairs(tile, cosines, 0);
    const float *query_labels = labels_ + tile.query_range.begin,
                *key_labels = labels_ + tile.key_range.begin;
    reduce_tile<SumReduction>(
        tile.key_range.size(), tile.query_range.size(), queries_.positive_cosine_sum + tile.query_range.begin,
        updates_keys ? tile.keys.positive_cosine_sum + tile.key_range.begin : nullptr,
        [=](Index i, Index j) INLINE_LAMBDA {
          const Vec term = select_positives(cosines(i, j), query_labels + j, key_labels + i);
          return ReductionTerms{term, term};
        });
  }

  // Raises the running maximum of `range` to `max_logits`, and rescales its sums.
  void update_running_max(const Side& side, Range range, float* max_logits) const {
    for (Index i = range.begin; i < range.end; i += kLanes) {
      const Vec previous = vec_at(side.running_max + i);
      const Vec current = clamp_min(previous, vec_at(max_logits + i - range.begin));
      vec_at(side.running_max + i) = current;
      const Vec correction = exp2(previous - current);
      vec_at(side.exp_sum + i) *= correction;
      for (int r = 0; r < kLanes && has_unscaled_grad_ && side.exp_sum == queries_.exp_sum; ++r)
        for (Index column = 0; column < d_ && correction[r] != 1; column += kLanes)
          side.grad(i + r, column) *= correction[r];
    }
  }

  void accumulate_softmax(const Tile& tile, int thread_index) const {
    const Matrix cosines = tiles_[thread_index], cache = tile.cache.data ? tile.cache : cosines;
    const Index query_count = tile.query_range.size(), key_count = tile.key_range.size();
    const bool updates_keys = tile.keys.exp_sum && !tile.is_diagonal;
    compute_cosines(tile, cosines);
    accumulate_positives(tile, cosines, updates_keys);
    mask_cosines(tile, cosines);

    const float scale = log2_logit_scale_;
    float* const query_sums = queries_.exp_sum + tile.query_range.begin;
    float* const key_sums = updates_keys ? tile.keys.exp_sum + tile.key_range.begin : nullptr;
    if (!uses_running_max_) {
      reduce_tile<SumReduction>(key_count, query_count, query_sums, key_sums,
                                [=](Index i, Index j) INLINE_LAMBDA {
                                  const Vec term = cache(i, j) = exp2(cosines(i, j) * scale);
                                  return ReductionTerms{term, term};
                                });
    } else {
      alignas(64) float max_query_logits[kTile], max_key_logits[kTile];
      for (Index i = 0; i < kTile; ++i) max_query_logits[i] = max_key_logits[i] = -kInfinity;
      reduce_tile<MaxReduction>(key_count, query_count, max_query_logits,
                                updates_keys ? max_key_logits : nullptr, [=](Index i, Index j) INLINE_LAMBDA {
                                  const Vec logit = cache(i, j) = cosines(i, j) * scale;
                                  return ReductionTerms{logit, logit};
                                });
      update_running_max(queries_, tile.query_range, max_query_logits);
      if (updates_keys) update_running_max(tile.keys, tile.key_range, max_key_logits);
      float* const query_max = queries_.running_max + tile.query_range.begin;
      const float* const key_max = updates_keys ? tile.keys.running_max + tile.key_range.begin : query_max;
      reduce_tile<SumReduction>(
          key_count, query_count, query_sums, key_sums, [=](Index i, Index j) INLINE_LAMBDA {
            const Vec logit = cache(i, j), term = cosines(i, j) = exp2(logit - vec_at(query_max + j));
            return ReductionTerms{term, exp2(logit - key_max[i])};
          });
    }
    if (tile.is_single_pass) accumulate_query_grad(tile, thread_index);
  }

  // Adds the thread's tile times the keys to the query gradient.
  void accumulate_query_grad(const Tile& tile, int thread_index) const {
    const Matrix weights = tiles_[thread_index], operand = F == kBf16 ? operands_[thread_index] : weights;
    const Range queries = tile.query_range, keys = tile.key_range;
    if constexpr (F == kBf16) pack_rows<F>(operand, weights, {0, keys.size()}, queries.size());
    matmul<Dot<F>>(queries_.grad.submatrix(queries.begin, 0), operand,
                   tile.keys.operand.submatrix(keys.begin / F, 0), queries.size(), d_, keys.size() / F, true);
  }

  // Scales the query gradient of the first pass, and adds the positives' terms if no second pass does.
  void finish_single_pass_grads(bool adds_positives) const {
    context_.run_tiles(n_, [&](Range rows, int) {
      for (Index column = 0; column < d_; column += kLanes) {
        for (Index i = rows.begin; i < rows.end; ++i) {
          if (has_unscaled_grad_) queries_.grad(i, column) *= queries_.softmax_weight[i];
          if (!adds_positives) continue;
          const float weight = queries_.positive_weight[i];
          if (queries_.grad.data) queries_.grad(i, column) -= weight * keys_.embedding.normalized(i, column);
          if (keys_.grad.data) keys_.grad(i, column) -= weight * queries_.embedding.normalized(i, column);
        }
      }
    });
  }

  // Returns the losses of kLanes rows of one side, and sets their gradient weights.
  Vec finish_softmax(const Side& side, Index row, Vec weight) const {
    const Vec exp_sum = vec_at(side.exp_sum + row), lse = vec_at(side.running_max + row) + log2(exp_sum);
    const Vec positive_logit_sum = vec_at(side.positive_cosine_sum + row) * log2_logit_scale_;
    Vec loss;
    if (labels_) {
      const Vec count = load(inputs_.positive_counts + row, n_ - row);
      const Vec inverse_count = count > 0 ? 1 / count : Vec{};
      // `product_scale` propagates the NaN of a row whose softmax is empty.
      loss = exp_sum == 0 ? 0 * vec_at(side.embedding.product_scale + row)
                          : lse - positive_logit_sum * inverse_count;
      vec_at(side.positive_weight + row) = weight * inverse_count;
    } else {
      loss = softplus2(lse - positive_logit_sum);
      weight *= sigmoid2(lse - positive_logit_sum);
      vec_at(side.positive_weight + row) = weight;
    }
    vec_at(side.softmax_weight + row) = exp_sum == 0 ? Vec{} : weight / exp_sum;
    return kLn2 * loss;
  }

  void write_losses() const {
    const float side_weight = inputs_.symmetric ? 0.5f : 1;
    double total = 0;
    for (Index row = 0; row < n_; row += kLanes) {
      const Vec weight = float(inputs_.loss_weight) *
                         (inputs_.row_weights ? load(inputs_.row_weights + row, n_ - row) : splat(1));
      Vec loss = side_weight * finish_softmax(queries_, row, side_weight * weight);
      if (inputs_.symmetric) loss += side_weight * finish_softmax(keys_, row, side_weight * weight);
      if (output_.row_losses) store(output_.row_losses + row, loss, n_ - row);
      for (Index i = 0; i < min(kLanes, n_ - row); ++i) total += double(weight[i]) * loss[i];
    }
    if (output_.loss) *output_.loss = total;
  }

  // The gradient of the loss for the tile's scores.
  void compute_score_grads(const Tile& tile, Matrix grads) const {
    if (!tile.cache.data) {
      compute_cosines(tile, grads);
      mask_cosines(tile, grads);
      for (Index j = 0; j < tile.query_range.size(); j += kLanes)
        for (Index i = 0; i < tile.key_range.size(); ++i) grads(i, j) *= log2_logit_scale_;
    }
    const Matrix source = tile.cache.data ? tile.cache : grads;
    const Index key_count = tile.key_range.size();
    const auto get_key_values = [&](const float* values) {
      alignas(64) static constexpr float kZeros[kTile] = {};
      return values ? values + tile.key_range.begin : kZeros;
    };
    const float *key_weights = get_key_values(tile.keys.softmax_weight),
                *key_max = get_key_values(tile.keys.running_max);
    const float* key_positive_weights = get_key_values(tile.keys.positive_weight);

    for (Index j = 0; j < tile.query_range.size(); j += kLanes) {
      const Index query = tile.query_range.begin + j;
      const Vec weight = vec_at(queries_.softmax_weight + query),
                query_max = vec_at(queries_.running_max + query);
      const Vec* values = &source(0, j);
      Vec* target = &grads(0, j);
      if (uses_running_max_ && tile.keys.running_max) {
        for (Index i = 0; i < key_count; ++i)
          target[i] = weight * exp2(values[i] - query_max) + key_weights[i] * exp2(values[i] - key_max[i]);
      } else if (uses_running_max_ || !tile.cache.data) {
        for (Index i = 0; i < key_count; ++i)
          target[i] = (weight + key_weights[i]) * exp2(values[i] - query_max);
      } else {
        for (Index i = 0; i < key_count; ++i) target[i] = (weight + key_weights[i]) * values[i];
      }
      if (!labels_ || !tile.has_positives) continue;
      const Vec positive_weight = vec_at(queries_.positive_weight + query);
      const float *query_labels = labels_ + query, *key_labels = labels_ + tile.key_range.begin;
      for (Index i = 0; i < key_count; ++i)
        target[i] -=
            select_positives(positive_weight + key_positive_weights[i], query_labels, key_labels + i);
    }
    fill_self_pairs(tile, grads, 0);
    for_each_positive(tile, grads, [&](float& grad, Index query, Index key) {
      grad = -queries_.positive_weight[query] - key_positive_weights[key - tile.key_range.begin];
    });
  }

  void accumulate_grads(const Tile& tile, int thread_index) const {
    const bool updates_keys = tile.keys.grad.data && !tile.is_diagonal;
    if (!queries_.grad.data && !updates_keys) return;
    const Matrix grads = tiles_[thread_index], operand = operands_[thread_index];
    const Range queries = tile.query_range, keys = tile.key_range;
    compute_score_grads(tile, grads);
    if (queries_.grad.data) accumulate_query_grad(tile, thread_index);
    if (!updates_keys) return;
    pack_transposed<F>(operand, grads, keys.size(), queries.size());
    matmul<Dot<F>>(tile.keys.grad.submatrix(keys.begin, 0), operand,
                   queries_.operand.submatrix(queries.begin / F, 0), keys.size(), d_, queries.size() / F,
                   true);
  }

  // Writes the gradient for a side's raw rows unless `result` is null. Returns the sum of its radial
  // components, which is that side's gradient for logit_scale.
  double write_grad(const Side& side, float* result) const {
    if (!side.grad.data) return 0;
    const Index row_count = side.embedding.rows;
    float* const radial_grads = context_.allocate_floats(pad_to_lanes(row_count));
    context_.run_tiles(row_count, [&](Range rows, int) {
      for (Index row = rows.begin; row < rows.end; row += kLanes)
        vec_at(radial_grads + row) =
            write_input_grad(result ? result + row * d_ : nullptr, result ? row_count - row : 0,
                             side.grad.submatrix(row, 0), side.embedding.normalized.submatrix(row, 0),
                             vec_at(side.embedding.inverse_norm + row) * float(inputs_.logit_scale), d_);
    });
    double total = 0;
    for (Index row = 0; row < row_count; ++row) total += radial_grads[row];
    return total;
  }

  Context& context_;
  const ContrastiveInputs& inputs_;
  const ContrastiveOutput& output_;
  const Index n_, d_;
  const float log2_logit_scale_;
  const bool uses_running_max_, excludes_self_;
  const Side queries_, keys_, negatives_;
  const PerThreadMatrix tiles_, operands_;
  float* labels_ = nullptr;
  bool has_unscaled_grad_ = false;  // from a single-pass block
};

}  // namespace
