// The top-k search and the k-means assignment, compiled once for each instruction set.
#include "knn/knn.h"

#include "common/parallel.h"
#include "knn/top_k_selector.h"
#include "layers/panel_gemm.h"

namespace {

// The products of one block of queries and keys fit the L2 cache.
constexpr Index kBlockQueries = 32, kBlockKeys = 1536, kProductStride = kBlockKeys + 16;

void pack_rows(RowOperand target, const float* source, Index row_count, Index feature_count) {
  for (Index row = 0; row < row_count; row += kTileRows) {
    pack_row_tile<false>(target, row, target.entry_count, [&](int i, Index feature) {
      return load_or_zero(source + (row + i) * feature_count + feature,
                          row + i < row_count ? feature_count - feature : 0);
    });
  }
}

struct SearchBuffers {
  RowOperand queries;
  float* products;
  TopKSelector selectors[kBlockQueries], spare;
};

__attribute__((noinline)) void compute_products(float* products, RowOperand queries, Index query_count,
                                                ColumnOperand keys, Index key_count, float* bias) {
  for (Index key = 0; key < key_count; key += kPanel) {
    for (Index row = 0; row < query_count; row += kTileRows) {
      Tile tile = {};
      multiply_tile<false>(tile, queries, row, keys.from_column(key));
      UNROLLED_FOR (int i = 0; i < kTileRows; ++i) {
        UNROLLED_FOR (int s = 0; s < 2; ++s) {
          const Index column = key + s * kLanes;
          vec_at(products + (row + i) * kProductStride + column) = tile[i][s] + vec_at(bias + column);
        }
      }
    }
  }
}

// The bias of kLanes keys from `key`, which is -infinity for padding.
INLINE Vec compute_bias(const TopKArgs& args, Index key) {
  const Index count = args.key_count - key;
  Vec bias = args.key_bias ? load_or_zero(args.key_bias + key, count) : Vec{};
  if (args.is_euclidean) {
    bias -= 0.5f * reduce_rows(args.keys + key * args.feature_count, count, args.feature_count,
                               [](Index, Vec x) { return x * x; });
  }
  for (Index lane = max(count, 0); lane < kLanes; ++lane) bias[lane] = -kInfinity;
  return bias;
}

void compute_single_query_products(const TopKArgs& args, SearchBuffers& buffers, Index first_key,
                                   Index key_count) {
  const auto multiply = [&](Index feature, Vec x) {
    return x * vec_at(buffers.queries.data + feature * kTileRows);
  };
  for (Index key = first_key; key < first_key + key_count; key += kLanes) {
    vec_at(buffers.products + key - first_key) =
        reduce_rows(args.keys + key * args.feature_count, args.key_count - key, args.feature_count,
                    multiply) +
        compute_bias(args, key);
  }
}

void search_block(const TopKArgs& args, ColumnOperand keys, float* bias, Index first_query,
                  SearchBuffers& buffers) {
  const Index query_count = min(kBlockQueries, args.query_count - first_query);
  const float* const queries = args.queries + first_query * args.feature_count;
  pack_rows(buffers.queries, queries, query_count, args.feature_count);
  for (Index key = 0; key < args.key_count; key += kBlockKeys) {
    const Index key_count = min(kBlockKeys, args.key_count - key);
    if (args.query_count == 1)
      compute_single_query_products(args, buffers, key, key_count);
    else
      compute_products(buffers.products, buffers.queries, query_count, keys.from_column(key), key_count,
                       bias + key);
    for (Index row = 0; row < query_count; ++row) {
      TopKSelector& selector = buffers.selectors[row];
      float* const products = buffers.products + row * kProductStride;
      if (key == 0) {
        selector.size = 0;
        selector.threshold = -kInfinity;
        selector.estimate_threshold(products, key_count, buffers.spare.scores);
      }
      selector.push(products, key_count, key, buffers.spare);
    }
  }
  for (Index row = 0; row < query_count; ++row) {
    TopKSelector& selector = buffers.selectors[row];
    selector.compact(buffers.spare);
    const float squared_norm = compute_squared_norm(queries + row * args.feature_count, args.feature_count);
    for (Index rank = 0, start = (first_query + row) * args.k; rank < args.k; ++rank) {
      const bool exists = rank < selector.size;  // a NaN is never selected
      const float score = exists ? selector.scores[rank] : -kInfinity, distance = squared_norm - 2 * score;
      args.scores[start + rank] = !args.is_euclidean ? score : distance < 0 ? 0 : distance;
      args.indices[start + rank] = exists ? selector.indices[rank] : 0;
    }
  }
}

void compute_top_k(const TopKArgs& args) {
  Workspace workspace;
  const Index depth = pad_to_panel(args.feature_count),
              block_count = ceil_div(args.query_count, kBlockQueries);
  const int thread_count = double(args.query_count) * args.key_count * depth < 1e7 ? 1 : args.thread_count;
  const ColumnOperand keys =
      allocate_with(workspace, [&](Arena& arena) { return arena.allocate_columns(depth, args.key_count); });
  float* const bias = workspace.allocate_floats(pad_to_panel(args.key_count));
  parallel_for(args.query_count == 1 ? 0 : pad_to_panel(args.key_count), 1024, thread_count,
               [&](Index begin, Index end) {
                 for (Index key = begin; key < end; key += kPanel) {
                   pack_transposed_panel<false>(keys.from_column(key), args.keys + key * args.feature_count,
                                                args.key_count - key, args.feature_count);
                 }
                 for (Index key = begin; key < end; key += kLanes)
                   vec_at(bias + key) = compute_bias(args, key);
               });

  auto* const buffers = allocate_array<SearchBuffers>(workspace, thread_count);
  for (int thread = 0; thread < thread_count; ++thread) {
    buffers[thread] = allocate_with(workspace, [&](Arena& arena) {
      const Index capacity = TopKSelector::get_capacity(args.k);
      const auto allocate_selector = [&] {
        return TopKSelector{args.k, 0, 0, arena.allocate(capacity),
                            reinterpret_cast<Index*>(arena.allocate(2 * capacity))};
      };
      SearchBuffers result{arena.allocate_rows(kBlockQueries, depth),
                           arena.allocate(kBlockQueries * kProductStride),
                           {},
                           allocate_selector()};
      for (TopKSelector& selector : result.selectors) selector = allocate_selector();
      return result;
    });
  }
  Index next_block = 0;
  run_parallel_region(block_count > 1 ? thread_count : 1, [&](int thread, int) {
    for (Index block; (block = __atomic_fetch_add(&next_block, 1, __ATOMIC_RELAXED)) < block_count;)
      search_block(args, keys, bias, block * kBlockQueries, buffers[thread]);
  });
}

// The vector lanes are points, so each keeps its own running maximum over the centers.
__attribute__((noinline)) void assign_panel(const AssignArgs& args, RowOperand centers, const float* bias,
                                            Index run, ColumnOperand points, Index first_point) {
  Vec best[2] = {splat(-kInfinity), splat(-kInfinity)};
  IntVec labels[2] = {};
  for (Index center = 0, first_row = run * pad_to_tile(args.k); center < args.k; center += kTileRows) {
    Tile tile = {};
    multiply_tile<false>(tile, centers, first_row + center, points);
    UNROLLED_FOR (int i = 0; i < kTileRows; ++i) {
      UNROLLED_FOR (int s = 0; s < 2; ++s) {
        const Vec score = tile[i][s] + bias[first_row + center + i];
        labels[s] = score > best[s] ? IntVec{} + static_cast<int>(center + i) : labels[s];
        best[s] = clamp_min(best[s], score);
      }
    }
  }
  for (Index i = 0; i < min(kPanel, args.point_count - first_point); ++i) {
    args.labels[run * args.point_count + first_point + i] = labels[i / kLanes][i % kLanes];
    args.scores[run * args.point_count + first_point + i] = best[i / kLanes][i % kLanes];
  }
}

void accumulate_run(const AssignArgs& args, Index run) {
  const Index feature_count = args.feature_count;
  float *const sums = args.sums + run * args.k * feature_count, *const totals = args.totals + run * args.k;
  std::memset(sums, 0, args.k * feature_count * sizeof(float));
  std::memset(totals, 0, args.k * sizeof(float));
  for (Index point = 0; point < args.point_count; ++point) {
    const Index label = args.labels[run * args.point_count + point];
    const float weight = args.weights[point], *const source = args.points + point * feature_count;
    float* const sum = sums + label * feature_count;
    totals[label] += weight;
#pragma omp simd
    for (Index feature = 0; feature < feature_count; ++feature) sum[feature] += weight * source[feature];
  }
}

void assign_to_centers(const AssignArgs& args) {
  Workspace workspace;
  const Index feature_count = args.feature_count, depth = pad_to_panel(feature_count),
              run_rows = pad_to_tile(args.k);
  const Index row_count = args.run_count * run_rows;
  const int thread_count = double(args.point_count) * row_count * depth < 2e6 ? 1 : args.thread_count;
  const RowOperand centers =
      allocate_with(workspace, [&](Arena& arena) { return arena.allocate_rows(row_count, depth); });
  float* const bias = workspace.allocate_floats(row_count);
  for (Index run = 0; run < args.run_count; ++run) {
    const float* const source = args.centers + run * args.k * feature_count;
    pack_rows({centers.get_tile(run * run_rows), centers.scales, depth}, source, args.k, feature_count);
    for (Index center = 0; center < run_rows; ++center) {
      bias[run * run_rows + center] =
          center < args.k ? -0.5f * compute_squared_norm(source + center * feature_count, feature_count)
                          : -kInfinity;
    }
  }

  const ColumnOperand scratch = allocate_with(
      workspace, [&](Arena& arena) { return arena.allocate_columns(depth, thread_count * kPanel); });
  const Index panel_count = ceil_div(args.point_count, kPanel);
  run_parallel_region(thread_count, [&](int thread, int team_size) {
    const ColumnOperand points = scratch.from_column(thread * kPanel);
    for (Index panel = panel_count * thread / team_size; panel < panel_count * (thread + 1) / team_size;
         ++panel) {
      const Index first = panel * kPanel;
      pack_transposed_panel<false>(points, args.points + first * feature_count, args.point_count - first,
                                   feature_count);
      for (Index run = 0; run < args.run_count; ++run) assign_panel(args, centers, bias, run, points, first);
    }
  });
  parallel_for(args.run_count, 1, thread_count, [&](Index begin, Index end) {
    for (Index run = begin; run < end; ++run) accumulate_run(args, run);
  });
}

}  // namespace

const KnnKernels ISA::knn_kernels = {::compute_top_k, ::assign_to_centers};
