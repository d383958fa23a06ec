// Tiling and task scheduling. No result depends on which thread runs a task.
#pragma once

#include "common/matrix.h"
#include "common/parallel.h"
#include "common/workspace.h"

namespace {

constexpr Index kTile = 192;  // a tile of weights and its operands fit the L2 cache

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Splits [0, pad_to_lanes(size)) into nearly equal tiles of whole strips, each at most `max_size`. The tile
// count is a multiple of `multiple` if possible.
struct Tiling {
  Index strips = 0, count = 0;
  Tiling() = default;
  Tiling(Index size, Index max_size, Index multiple = 1)
      : strips(ceil_div(size, kLanes)),
        count(min(strips, ceil_div(ceil_div(strips, max_size / kLanes), multiple) * multiple)) {}
  Range operator[](Index tile) const {
    return {strips * tile / count * kLanes, strips * (tile + 1) / count * kLanes};
  }
  Index max_tile_size() const { return ceil_div(strips, count) * kLanes; }
};

inline void fill_zeros(Matrix matrix, Range rows, Index columns) {
  for (Index column = 0; column < columns; column += kLanes)
    std::memset(matrix.address(rows.begin, column), 0, rows.size() * sizeof(Vec));
}

// The thread count and scratch memory of one call.
struct Context {
  int thread_count;
  Workspace workspace;

  // Below 20 MFLOP, passing data between cores costs more than a second core saves.
  Context(int max_thread_count, double flop_count) : thread_count(flop_count < 2e7 ? 1 : max_thread_count) {}

  float* allocate_floats(Index count) { return workspace.allocate_floats(count); }
  template <class T>
  T* allocate(Index count) {
    return reinterpret_cast<T*>(allocate_floats(ceil_div(count * sizeof(T), sizeof(float))));
  }
  float* allocate_zeros(Index count) {
    return static_cast<float*>(std::memset(allocate_floats(count), 0, count * sizeof(float)));
  }

  // An odd stride, in cache lines, keeps strips from evicting each other.
  Matrix allocate_matrix(Index rows, Index columns) {
    const Index stride = (ceil_div(pad_to_lanes(rows) * kLanes, 16) | 1) * 16;
    return {allocate_floats(stride * ceil_div(columns, kLanes)), stride};
  }

  Matrix allocate_zero_matrix(Index rows, Index columns) {
    const Matrix matrix = allocate_matrix(rows, columns);
    run_tiles(rows, [&](Range range, int) { fill_zeros(matrix, range, columns); });
    return matrix;
  }

  // Calls body(task, thread_index) for each task. It uses all threads or one, since OpenMP terminates the
  // threads that a smaller team excludes.
  template <class Body>
  void run(Index task_count, const Body& body, bool has_equal_tasks = true) const {
    Index next_task = 0;
    run_parallel_region(task_count > 1 ? thread_count : 1, [&](int thread_index, int team_size) {
      // Static scheduling keeps a few equal tasks in the same thread's cache across passes.
      const bool is_static = team_size == 1 || (has_equal_tasks && task_count <= 4 * team_size);
      const Index end = is_static ? task_count * (thread_index + 1) / team_size : task_count;
      Index next_static_task = task_count * thread_index / team_size;
      for (Index task; (task = is_static ? next_static_task++
                                         : __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED)) < end;)
        body(task, thread_index);
    });
  }

  // Calls body(range, thread) on tiles that cover [0, size).
  template <class Body>
  void run_tiles(Index size, const Body& body) const {
    const Tiling tiles(size, kTile, thread_count);
    run(tiles.count, [&](Index tile, int thread_index) { body(tiles[tile], thread_index); });
  }

  // Calls body(i, j, thread_index) for i <= j < count. The diagonal, which tends to cost less, comes last.
  template <class Body>
  void run_triangle(Index count, const Body& body) const {
    const Index pair_count = count * (count - 1) / 2;
    const auto run_task = [&](Index task, int thread_index) {
      const Index j = task < pair_count ? Index((__builtin_sqrt(8.0 * task + 1) + 1) / 2) : task - pair_count;
      body(task < pair_count ? task - j * (j - 1) / 2 : j, j, thread_index);
    };
    run(pair_count + count, run_task, false);
  }
};

// Tiles for the upper triangle of a symmetric matrix: small enough that the diagonal ones waste little.
inline Tiling make_triangle_tiling(Index size) {
  constexpr Index group = kBlockStrips * kLanes;
  return {size, min(kTile, ceil_div(size, 8 * group) * group)};
}

// The tiles of a matrix, or of one triangle of a symmetric matrix, scheduled so that concurrent tiles share
// no row range and no column range. A tile can therefore accumulate into both without locks, in an order that
// depends only on the thread count.
struct TileGrid {
  Tiling rows, columns;
  Index worker_count = 0;
  bool is_triangular = false;

  static TileGrid make_rectangular(Index row_count, Index column_count, int thread_count) {
    const Index workers = max(1, min(thread_count, min(row_count, column_count) / 32));
    return {{row_count, kTile, workers}, {column_count, kTile, workers}, workers, false};
  }

  static TileGrid make_triangular(Index size, int thread_count) {
    const Index workers = max(1, min(thread_count, size / 128));
    const Tiling tiles(size, kTile, 2 * workers);
    return {tiles, tiles, workers, true};
  }

  Index tile_count() const {
    return is_triangular ? rows.count * (rows.count + 1) / 2 : rows.count * columns.count;
  }
  Index max_tile_area() const { return rows.max_tile_size() * columns.max_tile_size(); }

  // Calls body(row_range, column_range, tile_index, thread_index) for each tile, with tile_index below
  // tile_count(). Tiles are grouped into panels, which are paired in round-robin order.
  template <class Body>
  void run(const Context& context, const Body& body) const {
    const Index panel_count = is_triangular ? 2 * worker_count : worker_count;
    const auto run_panel_pair = [&](Index a, Index b, int thread_index) {
      for (Index i = rows.count * a / panel_count; i < rows.count * (a + 1) / panel_count; ++i) {
        const Index first = is_triangular && a == b ? i : columns.count * b / panel_count;
        for (Index j = first; j < columns.count * (b + 1) / panel_count; ++j) {
          const Index index =
              is_triangular ? max(i, j) * (max(i, j) + 1) / 2 + min(i, j) : i * columns.count + j;
          body(rows[i], columns[j], index, thread_index);
        }
      }
    };
    for (Index round = 0; round < panel_count; ++round) {
      context.run(worker_count, [&](Index worker, int thread_index) {
        if (!is_triangular) return run_panel_pair(worker, (worker + round) % panel_count, thread_index);
        const Index a = ((round + 1) / 2 + worker) % panel_count,
                    b = (round / 2 - worker + panel_count) % panel_count;
        run_panel_pair(a, b, thread_index);
        // Two diagonal blocks equal the work of one pair.
        if (a == b) run_panel_pair(a + worker_count, a + worker_count, thread_index);
      });
    }
  }
};

// One matrix for each thread.
class PerThreadMatrix {
 public:
  PerThreadMatrix() = default;
  PerThreadMatrix(Context& context, Index rows, Index columns)
      : column_count_(pad_to_lanes(columns)),
        all_(context.allocate_matrix(rows, column_count_ * context.thread_count)) {}
  Matrix operator[](int thread_index) const { return all_.submatrix(0, thread_index * column_count_); }

 private:
  Index column_count_ = 0;
  Matrix all_;
};

}  // namespace
