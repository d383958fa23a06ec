// Multilayer perceptrons, Adam and row normalization, on contiguous row-major float arrays.
#pragma once

#include <cstdint>

#include "common/isa.h"

// A linear map, then batch normalization if there is `running`, `scale` and `shift` where given, and ReLU and
// dropout if `activate`. The gradients accumulate.
struct Layer {
  std::int64_t in_features, out_features;
  const float *weight, *scale, *shift;
  float* running;  // (2, out_features): mean and variance
  float *grad_weight, *grad_scale, *grad_shift;
  bool activate;
  float dropout;
};

struct Mlp {
  static constexpr int kMaxLayers = 8;
  Layer layers[kMaxLayers];
  int layer_count;
  float momentum, epsilon;
};

// One pass of an MLP over a batch. Rows that `mask` excludes are skipped, and zeroed in `target`.
struct MlpCall {
  const Mlp* mlp;
  std::int64_t row_count;
  const bool* mask;     // optional
  const float* source;  // the input, or in the backward pass the output's gradient
  float* target;        // the output, or in the backward pass the input's gradient, which is optional
  float* cache;         // optional; get_cache_size floats that the forward pass writes for the backward pass
  bool frozen;          // whether the parameters get no gradient
  std::uint32_t seed;
};

// Adam, which also zeroes the gradients and updates the exponential moving average of the first `ema_size`
// weights.
struct AdamStep {
  std::int64_t size, ema_size;
  float *weights, *exp_avg, *exp_avg_sq, *ema, *grad;
  float step_size, beta1, beta2, epsilon, momentum;  // step_size and epsilon include the bias corrections
  int thread_count;
};

// Multiplies each row by scale / sqrt(squared norm + epsilon).
struct RowNormalization {
  std::int64_t row_count, feature_count;
  const float* source;
  float* target;
  float epsilon, scale;
  int thread_count;
};

// No result depends on the thread count. The calls of one group must not share an MLP.
struct LayerKernels {
  std::int64_t (*get_cache_size)(const Mlp&, std::int64_t row_count);
  void (*run_forward)(const MlpCall* calls, std::int64_t call_count, int thread_count);
  void (*run_backward)(const MlpCall* calls, std::int64_t call_count, int thread_count);
  void (*run_inference)(const MlpCall& call, int thread_count);
  void (*apply_adam)(const AdamStep&);
  void (*normalize_rows)(const RowNormalization&);
};

DECLARE_TABLE(LayerKernels, layer_kernels)
