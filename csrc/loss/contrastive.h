// The loss without a walk and all its gradients, from one score matrix: CLIP, SimCLR, MoCo and SupCon.
#pragma once

#include <cstdint>

#include "common/isa.h"
#include "loss/loss.h"

// The fields of ContrastiveInputs in divide_fast/ops/protocol.py. Every array is contiguous.
struct ContrastiveInputs {
  InputMatrix query, key, negatives;  // without `key`, the keys are the queries and self-pairs are excluded
  const std::uint8_t* mask;           // optional
  const std::int32_t* labels;         // optional
  const float* positive_counts;       // given with `labels`
  const float* row_weights;           // optional; multiplied by `loss_weight`
  double loss_weight, logit_scale;
  bool symmetric, batch_negatives;
  bool partial_cache;  // for tests: store only half of the score tiles
  int thread_count;
};

// Each field may be null. Gradients are those of `loss`, the weighted sum of `row_losses`.
struct ContrastiveOutput {
  float *row_losses, *loss, *query_grad, *key_grad, *negatives_grad, *logit_scale_grad;
};

struct ContrastiveKernels {
  void (*compute_loss_and_grads)(const ContrastiveInputs&, const ContrastiveOutput&);
};

DECLARE_TABLE(ContrastiveKernels, contrastive_kernels)
