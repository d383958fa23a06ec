// The entry point of the loss without a walk, compiled once for each instruction set.
#include "loss/contrastive_pass.h"
#include "loss/mask_compaction.h"

namespace {

void compute_loss_and_grads(const ContrastiveInputs& unmasked_inputs, const ContrastiveOutput& output) {
  const Index n = unmasked_inputs.query.rows, d = unmasked_inputs.query.feature_count;
  const Index negative_count = unmasked_inputs.negatives.rows;
  const MaskCompaction compaction(unmasked_inputs.mask, n);
  Context context(unmasked_inputs.thread_count,
                  6.0 * compaction.count() * (compaction.count() + negative_count) * (d + 16));

  ContrastiveInputs inputs = unmasked_inputs;
  for (InputMatrix* input : {&inputs.query, &inputs.key}) *input = compaction.gather(context, *input);
  inputs.labels = compaction.gather(context, inputs.labels, n);
  inputs.positive_counts = compaction.gather(context, inputs.positive_counts, n);
  inputs.row_weights = compaction.gather(context, inputs.row_weights, n);

  if (compaction.count()) {
    dispatch_format({inputs.query, inputs.key, inputs.negatives},
                    [&]<Format F>() { ContrastivePass<F>(context, inputs, output).run(); });
  } else {
    for (float* scalar : {output.loss, output.logit_scale_grad})
      if (scalar) *scalar = 0;
    if (output.negatives_grad) std::memset(output.negatives_grad, 0, negative_count * d * sizeof(float));
  }
  compaction.scatter(output.row_losses, 1, 1);
  for (float* grad : {output.query_grad, output.key_grad}) compaction.scatter(grad, 1, d);
}

}  // namespace

const ContrastiveKernels ISA::contrastive_kernels = {::compute_loss_and_grads};
