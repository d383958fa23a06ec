// Scheduling of MLP passes on threads, Adam and row normalization. Compiled once for each instruction set.
#include "layers/layers.h"

#include "common/parallel.h"
#include "layers/mlp_pass.h"

namespace {

using TrainingPass = MlpPass<kHasInt16>;
constexpr Index kInferenceChunkRows = 192;

Activations allocate_activations(Workspace& workspace, Index row_count, Index width) {
  return allocate_with(workspace, [&](Arena& arena) {
    return Activations{arena.allocate_matrix(pad_to_tile(row_count), width),
                       arena.allocate_rows(row_count, pad_to_panel(width)),
                       reinterpret_cast<std::uint32_t*>(arena.allocate(row_count))};
  });
}

ColumnOperand allocate_scratch(Workspace& workspace, Index depth) {
  return allocate_with(workspace,
                       [&](Arena& arena) { return arena.allocate_columns(pad_to_panel(depth), kPanel); });
}

// Lists the rows that the mask keeps, and zeroes the target's other rows.
template <class Pass>
Pass start_pass(Workspace& workspace, const MlpCall& call, bool is_training, bool is_backward) {
  Index* const rows = allocate_array<Index>(workspace, call.row_count);
  Pass pass{&call, rows, 0, is_training, {}, {}};
  const Index width = pass.get_width(is_backward ? 0 : pass.get_layer_count());
  for (Index row = 0; row < call.row_count; ++row) {
    if (!call.mask || call.mask[row])
      rows[pass.row_count++] = row;
    else if (call.target)
      std::memset(call.target + row * width, 0, width * sizeof(float));
  }
  if (call.cache) pass.map_cache();
  return pass;
}

Index get_max_width(const Mlp& mlp) {
  Index width = mlp.layers[0].in_features;
  for (int index = 0; index < mlp.layer_count; ++index) width = max(width, mlp.layers[index].out_features);
  return width;
}

template <class Pass>
double count_multiplications(const Pass& pass) {
  double count = 0;
  for (int index = 0; index < pass.get_layer_count(); ++index)
    count += pass.get_width(index) * pass.get_width(index + 1);
  return count * (pass.row_count + 16);
}

// A pass is a sequence of phases: even ones work on panels of columns, and odd ones pack tiles of rows.
template <class Pass>
struct Phase {
  const Pass& pass;
  int index;
  bool is_backward;

  int get_boundary() const { return is_backward ? pass.get_layer_count() - index / 2 : index / 2; }

  Index count_tasks() const {
    const int last = 2 * pass.get_layer_count() - (pass.call->target ? 0 : 2);
    if (index > last) return 0;
    return index % 2 ? ceil_div(pass.row_count, kTileRows) : ceil_div(pass.get_width(get_boundary()), kPanel);
  }

  void run(Index begin, Index end, ColumnOperand scratch) const {
    const int boundary = get_boundary();
    for (Index task = begin; task < end; ++task) {
      if (index % 2) {
        pass.pack_rows(boundary, task * kTileRows);
        if (pass.is_training && !is_backward) pass.hash_rows(boundary, task * kTileRows);
      } else if (is_backward) {
        pass.compute_backward_panel(boundary, task * kPanel, scratch);
      } else {
        pass.compute_forward_panel(boundary, task * kPanel, scratch);
      }
    }
  }
};

template <class Pass>
void run_whole_pass(const Pass& pass, bool is_backward, ColumnOperand scratch) {
  for (int index = 0; index <= 2 * pass.get_layer_count(); ++index) {
    const Phase<Pass> phase{pass, index, is_backward};
    phase.run(0, phase.count_tasks(), scratch);
  }
}

// Each thread runs whole passes where that balances the load, which needs no barrier and keeps activations in
// its cache. Otherwise the threads divide each phase of each pass.
void run_group(const MlpCall* calls, Index call_count, int thread_count, bool is_backward) {
  Workspace workspace;
  TrainingPass* const passes = allocate_array<TrainingPass>(workspace, call_count);
  double total_cost = 0;
  Index max_rows = 0, max_width = 0;
  for (Index i = 0; i < call_count; ++i) {
    passes[i] = start_pass<TrainingPass>(workspace, calls[i], true, is_backward);
    total_cost += count_multiplications(passes[i]);
    max_rows = max(max_rows, passes[i].row_count);
    max_width = max(max_width, get_max_width(*calls[i].mlp));
  }
  if (total_cost < 2e6) thread_count = 1;

  int* const owners = allocate_array<int>(workspace, call_count);
  double preceding_cost = 0, load = 0;
  bool is_balanced = true;
  for (Index i = 0; i < call_count; ++i) {
    const double cost = count_multiplications(passes[i]);
    owners[i] = static_cast<int>((preceding_cost + cost / 2) / total_cost * thread_count);
    preceding_cost += cost;
    load = cost + (i && owners[i] == owners[i - 1] ? load : 0);
    is_balanced &= load <= 1.15 * total_cost / thread_count;
  }

  auto* const scratch = allocate_array<ColumnOperand>(workspace, thread_count);
  auto* const activations = allocate_array<Activations>(workspace, thread_count);
  for (int thread = 0; thread < thread_count; ++thread) {
    scratch[thread] = allocate_scratch(workspace, max(max_rows, max_width));
    activations[thread] =
        is_balanced || !thread ? allocate_activations(workspace, max_rows, max_width) : activations[0];
  }
  for (Index i = 0; i < call_count; ++i) passes[i].activations = activations[owners[i]];

  if (is_balanced) {
    return run_parallel_region(thread_count, [&](int thread, int team_size) {
      for (Index i = 0; i < call_count; ++i)
        if (owners[i] % team_size == thread) run_whole_pass(passes[i], is_backward, scratch[thread]);
    });
  }
  for (Index i = 0; i < call_count; ++i) {
    for (int index = 0; index <= 2 * passes[i].get_layer_count(); ++index) {
      const Phase<TrainingPass> phase{passes[i], index, is_backward};
      const Index task_count = phase.count_tasks();
      run_parallel_region(task_count > 1 ? thread_count : 1, [&](int thread, int team_size) {
        phase.run(task_count * thread / team_size, task_count * (thread + 1) / team_size, scratch[thread]);
      });
    }
  }
}

// Inference uses float products, and threads take chunks of rows.
void run_inference(const MlpCall& call, int thread_count) {
  using Pass = MlpPass<false>;
  Workspace workspace;
  const Pass whole = start_pass<Pass>(workspace, call, false, false);
  const Index chunk_count = ceil_div(whole.row_count, kInferenceChunkRows), width = get_max_width(*call.mlp);
  if (chunk_count < 2) thread_count = 1;
  auto* const scratch = allocate_array<ColumnOperand>(workspace, thread_count);
  auto* const activations = allocate_array<Activations>(workspace, thread_count);
  for (int thread = 0; thread < thread_count; ++thread) {
    scratch[thread] = allocate_scratch(workspace, width);
    activations[thread] = allocate_activations(workspace, min(whole.row_count, kInferenceChunkRows), width);
  }
  Index next_chunk = 0;
  run_parallel_region(thread_count, [&](int thread, int) {
    for (Index chunk; (chunk = __atomic_fetch_add(&next_chunk, 1, __ATOMIC_RELAXED)) < chunk_count;) {
      Pass pass = whole;
      pass.rows += chunk * kInferenceChunkRows;
      pass.row_count = min(kInferenceChunkRows, whole.row_count - chunk * kInferenceChunkRows);
      pass.activations = activations[thread];
      run_whole_pass(pass, false, scratch[thread]);
    }
  });
}

Index get_cache_size(const Mlp& mlp, Index row_count) {
  const MlpCall call{&mlp, row_count, nullptr, nullptr, nullptr, nullptr, false, 0};
  return TrainingPass{&call, nullptr, 0, true, {}, {}}.map_cache();
}

template <bool UpdateEma>
void apply_adam_to_range(const AdamStep step, Index begin, Index end) {
#pragma omp simd
  for (Index i = begin; i < end; ++i) {
    const float grad = step.grad[i];
    const float exp_avg = step.exp_avg[i] = step.beta1 * step.exp_avg[i] + (1 - step.beta1) * grad;
    const float exp_avg_sq = step.exp_avg_sq[i] =
        step.beta2 * step.exp_avg_sq[i] + (1 - step.beta2) * grad * grad;
    const float weight = step.weights[i] -=
        step.step_size * exp_avg / (__builtin_sqrtf(exp_avg_sq) + step.epsilon);
    step.grad[i] = 0;
    if constexpr (UpdateEma) step.ema[i] += (1 - step.momentum) * (weight - step.ema[i]);
  }
}

void apply_adam(const AdamStep& step) {
  run_parallel_region(step.size > 32768 ? step.thread_count : 1, [&](int thread, int team_size) {
    // Cuts at multiples of 64 keep the vectorized and the scalar remainder loops independent of `team_size`.
    const auto cut = [&](Index size, int part) {
      return part == team_size ? size : size / 64 * part / team_size * 64;
    };
    const Index ema_size = step.ema_size, rest = step.size - ema_size;
    apply_adam_to_range<true>(step, cut(ema_size, thread), cut(ema_size, thread + 1));
    apply_adam_to_range<false>(step, ema_size + cut(rest, thread), ema_size + cut(rest, thread + 1));
  });
}

void normalize_rows(const RowNormalization& args) {
  parallel_for(args.row_count, ceil_div(65536, max(args.feature_count, 1)), args.thread_count,
               [&](Index begin, Index end) {
                 const Index width = args.feature_count;
                 for (Index row = begin; row < end; ++row) {
                   const float* const source = args.source + row * width;
                   float* const target = args.target + row * width;
                   const float factor =
                       args.scale / __builtin_sqrtf(compute_squared_norm(source, width) + args.epsilon);
#pragma omp simd
                   for (Index i = 0; i < width; ++i) target[i] = source[i] * factor;
                 }
               });
}

}  // namespace

const LayerKernels ISA::layer_kernels = {
    ::get_cache_size,
    [](const MlpCall* calls, Index call_count, int thread_count) {
      run_group(calls, call_count, thread_count, false);
    },
    [](const MlpCall* calls, Index call_count, int thread_count) {
      run_group(calls, call_count, thread_count, true);
    },
    ::run_inference,
    ::apply_adam,
    ::normalize_rows,
};
