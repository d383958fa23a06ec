// Batch normalization, ReLU and dropout on one strip of columns, while it is in the L1 cache.
#pragma once

#include "layers/layers.h"
#include "layers/panel_gemm.h"

namespace {

// The same function as in divide_fast/ops/layers/reference.py and kernels/layers/epilogue.py.
template <class T>
INLINE T hash_uint32(T x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  return (x ^ (x >> 15)) * 0x2c1b3c6du;
}

template <int... Lane>
INLINE UintVec make_lane_indices(std::integer_sequence<int, Lane...>) {
  return UintVec{Lane...};
}

// The kLanes columns of a layer's output from `column`. Rows from `row_count` on are padding.
struct Strip {
  const Layer& layer;
  Index column, row_count;
  Vec* values;
  Vec* saved;          // optional: the normalized values, whose lowest bit is set where the unit is active
  float* inverse_std;  // with `saved`

  Index get_width() const { return layer.out_features - column; }
  Vec load_parameter(const float* parameter, float fallback) const {
    return parameter ? load_or_zero(parameter + column, get_width()) : splat(fallback);
  }
  void accumulate(float* parameter, Vec increment) const {
    if (parameter) store_if_any(parameter + column, load_parameter(parameter, 0) + increment, get_width());
  }
  template <class Term>
  INLINE Vec sum(const Term& term) const {
    Vec sums[4] = {};
    Index row = 0;
    for (; row + 4 <= row_count; row += 4)
      UNROLLED_FOR (int i = 0; i < 4; ++i) sums[i] += term(row + i);
    for (; row < row_count; ++row) sums[0] += term(row);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// In training, `row_hashes` holds a random number per row; in inference it is null.
inline void apply_batch_norm(const Strip strip, const Mlp& mlp, const std::uint32_t* row_hashes) {
  const Layer& layer = strip.layer;
  const Index row_count = strip.row_count;
  Vec* const values = strip.values;
  Vec mean = {}, inverse_std = splat(1);
  if (layer.running) {
    float* const running_variance = layer.running + layer.out_features;
    mean = strip.load_parameter(layer.running, 0);
    Vec variance = strip.load_parameter(running_variance, 0);
    if (row_hashes) {
      const Vec old_mean = mean, old_variance = variance;
      const float count = max(row_count, 1);
      mean = strip.sum([&](Index row) { return values[row]; }) / count;
      variance = strip.sum([&](Index row) { return (values[row] - mean) * (values[row] - mean); }) / count;
      if (row_count > 1) {
        strip.accumulate(layer.running, mlp.momentum * (mean - old_mean));
        strip.accumulate(running_variance, mlp.momentum * (variance * (count / (count - 1)) - old_variance));
      }
    }
    inverse_std = 1 / sqrt(variance + mlp.epsilon);
  }
  if (strip.saved) vec_at(strip.inverse_std) = inverse_std;

  const bool activate = layer.activate, drop = row_hashes && layer.dropout > 0;
  const float dropout_scale = drop ? 1 / (1 - layer.dropout) : 1;
  const Vec scale = strip.load_parameter(layer.scale, 1) * dropout_scale;
  const Vec shift = strip.load_parameter(layer.shift, 0) * dropout_scale;
  const UintVec columns = make_lane_indices(kLaneIndices) + static_cast<std::uint32_t>(strip.column);
  const auto threshold = static_cast<std::int32_t>(layer.dropout * (1 << 24));
  for (Index row = 0; row < row_count; ++row) {
    const Vec normalized = (values[row] - mean) * inverse_std, output = normalized * scale + shift;
    IntVec is_zeroed = activate ? output <= 0 : IntVec{};
    if (drop) is_zeroed |= (IntVec)(hash_uint32(columns + row_hashes[row]) >> 8) < threshold;
    values[row] = (Vec)((IntVec)output & ~is_zeroed);
    if (strip.saved) strip.saved[row] = (Vec)(((IntVec)normalized | 1) + is_zeroed);
  }
}

// Replaces the gradient of the strip's output by that of its input.
inline void backpropagate_batch_norm(const Strip strip, bool frozen) {
  const Layer& layer = strip.layer;
  Vec *const grads = strip.values, *const saved = strip.saved;
  const float dropout_scale = 1 / (1 - layer.dropout);
  const Vec sum =
      strip.sum([&](Index row) { return grads[row] = ((IntVec)saved[row] & 1) != 0 ? grads[row] : Vec{}; });
  const Vec moment = strip.sum([&](Index row) { return grads[row] * saved[row]; });
  if (!frozen) {
    strip.accumulate(layer.grad_scale, moment * dropout_scale);
    strip.accumulate(layer.grad_shift, sum * dropout_scale);
  }
  const Vec gain = strip.load_parameter(layer.scale, 1) * dropout_scale * vec_at(strip.inverse_std);
  const float inverse_count = layer.running ? 1.f / max(strip.row_count, 1) : 0;
  const Vec slope = moment * inverse_count, mean = sum * inverse_count;
  for (Index row = 0; row < strip.row_count; ++row)
    grads[row] = (grads[row] - mean - saved[row] * slope) * gain;
}

}  // namespace
