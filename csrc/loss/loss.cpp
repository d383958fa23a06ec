// The entry points of the loss, compiled once for each instruction set.
#include "loss/backward.h"
#include "loss/forward.h"
#include "loss/mask_compaction.h"
#include "loss/nearest_rows.h"

namespace {

template <class Body>
void dispatch_format(const LossInputs& inputs, const Body& body) {
  dispatch_format({inputs.query, inputs.key, inputs.graph, inputs.negatives}, body,
                  !(inputs.walk.steps && inputs.walk.exact_distances));
}

double estimate_flop_count(const LossInputs& inputs, double n) {
  const double sets = inputs.query.rows / inputs.key.rows;
  return (4 * sets * (n + inputs.negatives.rows) + 2.0 * inputs.walk.steps * n) * n *
         (inputs.key.feature_count + 16);
}

void forward(const LossInputs& unmasked_inputs, const std::uint8_t* mask, const ForwardOutput& output) {
  const MaskCompaction compaction(mask, unmasked_inputs.key.rows);
  Context context(unmasked_inputs.thread_count, estimate_flop_count(unmasked_inputs, compaction.count()));
  const LossInputs inputs = compaction.gather(context, unmasked_inputs);
  if (compaction.count())
    dispatch_format(inputs, [&]<Format F>() { ForwardPass<F>(context, inputs, output); });
  const Index sets = unmasked_inputs.query.rows / unmasked_inputs.key.rows;
  for (float* values : {output.loss, output.temperature_row_grad, output.lse})
    compaction.scatter(values, sets, 1);
  compaction.scatter(output.query_row_grad, sets, unmasked_inputs.key.feature_count);
}

void compute_key_grads(const LossInputs& unmasked_inputs, const std::uint8_t* mask, const float* weights,
                       const float* lse, float* key_grad, float* negative_grad) {
  const MaskCompaction compaction(mask, unmasked_inputs.key.rows);
  Context context(unmasked_inputs.thread_count, estimate_flop_count(unmasked_inputs, compaction.count()));
  const LossInputs inputs = compaction.gather(context, unmasked_inputs);
  weights = compaction.gather(context, weights, unmasked_inputs.query.rows);
  lse = compaction.gather(context, lse, unmasked_inputs.query.rows);
  if (compaction.count()) {
    dispatch_format(inputs, [&]<Format F>() {
      KeyBackwardPass<F>(context, inputs, weights, lse).write_grads(key_grad, negative_grad);
    });
  } else if (negative_grad) {
    std::memset(negative_grad, 0,
                unmasked_inputs.negatives.rows * unmasked_inputs.negatives.feature_count * sizeof(float));
  }
  compaction.scatter(key_grad, 1, unmasked_inputs.key.feature_count);
}

void compute_transition_matrix(const InputMatrix& z, const WalkSettings& settings, float* result,
                               int thread_count) {
  const Index n = z.rows;
  Context context(thread_count,
                  double(n) * n * (z.feature_count + 32 + n * count_power_products(settings.steps)));
  const Embedding<kFp32> rows(context, {z});
  const AffinityMatrix power =
      compute_affinity_power(context, HeatKernel<kFp32>(context, rows, settings), settings.steps);
  context.run_tiles(n, [&](Range range, int) {
    for (Index first = range.begin; first < range.end; first += kLanes) {
      const Vec inverse_degrees = 1 / vec_at(power.sums + first);
      for (Index j = 0; j < n; j += kLanes)
        for (Index i = first; i < min(first + kLanes, n); ++i)
          store(result + i * n + j, power.matrix(i, j) * inverse_degrees[i - first], n - j);
    }
  });
}

Matrix load_matrix(Context& context, const InputMatrix& input) {
  const RowReader reader{input};
  const Matrix matrix = context.allocate_matrix(input.rows, input.feature_count);
  context.run_tiles(input.rows, [&](Range rows, int) {
    for (Index i = rows.begin; i < rows.end; ++i)
      for (Index column = 0; column < input.feature_count; column += kLanes)
        matrix(i, column) = reader.read(i, column);
  });
  return matrix;
}

void compute_displacement(const DisplacementArgs& args) {
  const MaskCompaction compaction(args.mask, args.z.rows);
  const Index n = compaction.count(), d = args.x.feature_count;
  Context context(args.thread_count, double(n) * n * (args.z.feature_count + 2.0 * args.walk.steps * d));
  if (n) {
    const Embedding<kFp32> z(context, {compaction.gather(context, args.z)});
    const Matrix x = load_matrix(context, compaction.gather(context, args.x));
    Walk<kFp32> walk(context, z, d, args.walk, 0);
    const Matrix result =
        args.transposed ? walk.compute_transposed_displacement(x) : walk.compute_displacement(x, x);
    context.run_tiles(n, [&](Range rows, int) {
      for (Index i = rows.begin; i < min(rows.end, n); ++i)
        for (Index column = 0; column < d; column += kLanes)
          store(args.result + i * d + column, result(i, column), d - column);
    });
  }
  compaction.scatter(args.result, 1, d);
}

void find_nearest_rows(const InputMatrix& z, const std::uint8_t* mask, Index start, Index stop, Index* result,
                       int thread_count) {
  Context context(thread_count, double(stop - start) * z.rows * (z.feature_count + 16));
  find_nearest_rows(context, Embedding<kFp32>(context, {z, mask}), start, stop, result);
}

void multiply_affinity(const AffinityMatmulArgs& args) {
  const Index n = args.z.rows, d = args.x.feature_count, first = args.start / kLanes * kLanes,
              count = args.stop - first;
  Context context(args.thread_count, 2.0 * n * count * (d + args.z.feature_count));
  const Matrix x = load_matrix(context, args.x);
  const Embedding<kFp32> z =
      args.cache_filled ? Embedding<kFp32>{} : Embedding<kFp32>(context, {args.z, args.mask});
  const HeatKernel<kFp32> heat(context, z, args.walk);
  // The spare row keeps strips from evicting each other.
  const Matrix cache{reinterpret_cast<float*>(ceil_div(reinterpret_cast<Index>(args.cache), 64) * 64),
                     (pad_to_lanes(n) + 1) * kLanes};
  const PerThreadMatrix tiles(context, kBlockDepth, kTile), products(context, kTile, d);
  const Tiling column_tiles(n, kBlockDepth);

  context.run_tiles(count, [&](Range range, int thread_index) {
    alignas(64) float sums[kTile] = {};
    const Range local_rows{first + range.begin, first + range.end};
    for (Index tile = 0; tile < column_tiles.count; ++tile) {
      const Range rows = column_tiles[tile];
      const Matrix weights = args.cache ? cache.submatrix(rows.begin, range.begin) : tiles[thread_index];
      if (!args.cache_filled) heat.compute_tile<kFp32>(rows, local_rows, thread_index, {weights, sums});
      matmul<Dot<kFp32>>(products[thread_index], weights, x.submatrix(rows.begin, 0), local_rows.size(), d,
                         rows.size(), tile > 0);
    }
    for (Index i = max(local_rows.begin, args.start); i < min(local_rows.end, args.stop); ++i) {
      if (!args.cache_filled) args.sums[i - args.start] = sums[i - local_rows.begin];
      for (Index column = 0; column < d; column += kLanes)
        store(args.product + (i - args.start) * d + column,
              products[thread_index](i - local_rows.begin, column), d - column);
    }
  });
}

}  // namespace

namespace ISA {
const LossKernels loss_kernels = {forward,           compute_key_grads,    compute_transition_matrix,
                                  multiply_affinity, compute_displacement, find_nearest_rows};
}
