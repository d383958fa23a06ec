// The phases of one MLP's forward and backward pass. The tasks of a phase are independent of each other.
#pragma once

#include "layers/batch_norm.h"

namespace {

// What the forward pass saves for one layer's backward pass.
struct LayerCache {
  ColumnOperand input;
  Matrix normalized;
  float* inverse_std;
};

// The activations between two layers, which all tasks of a pass share.
struct Activations {
  Matrix values;
  RowOperand packed;
  std::uint32_t* row_hashes;
};

inline bool has_epilogue(const Layer& layer) { return layer.running || layer.shift || layer.activate; }

template <bool Int16>
struct MlpPass {
  const MlpCall* call;
  const Index* rows;  // the rows that the mask keeps
  Index row_count;
  bool is_training;
  LayerCache caches[Mlp::kMaxLayers];
  Activations activations;

  const Layer& get_layer(int index) const { return call->mlp->layers[index]; }
  int get_layer_count() const { return call->mlp->layer_count; }
  Index get_padded_row_count() const { return pad_to_tile(row_count); }
  // Boundary b lies before layer b, so boundary 0 is the input.
  Index get_width(int boundary) const {
    return boundary ? get_layer(boundary - 1).out_features : get_layer(0).in_features;
  }

  Index map_cache() {
    Arena arena{call->cache};
    const Index capacity = pad_to_tile(call->row_count);
    for (int index = 0; index < get_layer_count(); ++index) {
      const Layer& layer = get_layer(index);
      const Index saved_width = has_epilogue(layer) ? layer.out_features : 0;
      caches[index] = {arena.allocate_columns(count_entries<Int16>(capacity), layer.in_features),
                       arena.allocate_matrix(capacity, saved_width),
                       arena.allocate(pad_to_panel(saved_width))};
    }
    return arena.size;
  }

  // Phase: one tile of the activations at `boundary` becomes part of the next product's left operand.
  void pack_rows(int boundary, Index row) const {
    const Matrix tile = activations.values.submatrix(row, 0);
    pack_row_tile<Int16>(get_packed_rows(boundary), row, pad_to_panel(get_width(boundary)),
                         [&](int i, Index feature) { return tile(i, feature); });
  }

  // Phase: one tile of rows gets the random numbers for the dropout of layer `index`.
  void hash_rows(int index, Index first_row) const {
    const std::uint32_t seed = hash_uint32<std::uint32_t>(call->seed + index);
    for (Index row = first_row; row < min(first_row + kTileRows, row_count); ++row)
      activations.row_hashes[row] = hash_uint32<std::uint32_t>(seed + rows[row]);
  }

  // Phase: computes one panel of the activations at `boundary`. `scratch` belongs to the calling thread.
  void compute_forward_panel(int boundary, Index column, ColumnOperand scratch) const {
    if (boundary == 0) {
      gather_panel(boundary, column);
    } else {
      const Layer& layer = get_layer(boundary - 1);
      if (!Int16 && row_count == 1) {
        multiply_single_row(layer, column);
      } else {
        pack_transposed_panel<Int16>(scratch, layer.weight + column * layer.in_features,
                                     layer.out_features - column, layer.in_features);
        multiply_panel(boundary - 1, column, scratch);
      }
      for (Index offset = 0; offset < kPanel && has_epilogue(layer); offset += kLanes) {
        apply_batch_norm(get_strip(boundary - 1, column + offset), *call->mlp,
                         is_training ? activations.row_hashes : nullptr);
      }
    }
    if (boundary == get_layer_count())
      scatter_panel(boundary, column);
    else if (call->cache && !call->frozen)
      pack_columns(caches[boundary].input.from_column(column), column);
  }

  // Phase: computes one panel of the gradient at `boundary`, and backpropagates it to the preceding product.
  void compute_backward_panel(int boundary, Index column, ColumnOperand scratch) const {
    if (boundary == get_layer_count()) {
      gather_panel(boundary, column);
    } else {
      const Layer& layer = get_layer(boundary);
      for (Index first = column; first < column + kPanel; first += kLanes) {
        pack_strip<Int16, kLanes>(
            scratch.from_column(first - column), pad_to_panel(layer.out_features), [&](Index row) {
              const Index count = row < layer.out_features ? layer.in_features - first : 0;
              return load_or_zero(layer.weight + row * layer.in_features + first, count);
            });
      }
      multiply_panel(boundary + 1, column, scratch);
    }
    if (boundary == 0) return scatter_panel(boundary, column);
    for (Index offset = 0; offset < kPanel && has_epilogue(get_layer(boundary - 1)); offset += kLanes)
      backpropagate_batch_norm(get_strip(boundary - 1, column + offset), call->frozen);
    if (!call->frozen) {
      pack_columns(scratch, column);
      accumulate_weight_grad(boundary - 1, column, scratch);
    }
  }

 private:
  RowOperand get_packed_rows(int boundary) const {
    const RowOperand& packed = activations.packed;
    return {packed.data, packed.scales, count_entries<Int16>(pad_to_panel(get_width(boundary)))};
  }

  Strip get_strip(int index, Index column) const {
    Strip strip{get_layer(index), column, row_count, &activations.values(0, column), nullptr, nullptr};
    if (call->cache) {
      strip.saved = &caches[index].normalized(0, column);
      strip.inverse_std = caches[index].inverse_std + column;
    }
    return strip;
  }

  void gather_panel(int boundary, Index column) const {
    const Index width = get_width(boundary);
    for (Index row = 0; row < get_padded_row_count(); ++row) {
      for (Index first = column; first < column + kPanel; first += kLanes) {
        activations.values(row, first) =
            row < row_count ? load_or_zero(call->source + rows[row] * width + first, width - first) : Vec{};
      }
    }
  }

  void scatter_panel(int boundary, Index column) const {
    const Index width = get_width(boundary);
    for (Index row = 0; row < row_count; ++row) {
      for (Index first = column; first < column + kPanel; first += kLanes)
        store_if_any(call->target + rows[row] * width + first, activations.values(row, first), width - first);
    }
  }

  void pack_columns(ColumnOperand target, Index column) const {
    for (Index offset = 0; offset < kPanel; offset += kLanes) {
      const Vec* strip = &activations.values(0, column + offset);
      pack_strip<Int16, 1>(target.from_column(offset), get_padded_row_count(),
                           [&](Index row) { return strip[row]; });
    }
  }

  void multiply_single_row(const Layer& layer, Index column) const {
    const auto multiply = [&](Index feature, Vec weights) {
      return weights * vec_at(activations.packed.data + feature * kTileRows);
    };
    for (Index first = column; first < column + kPanel; first += kLanes) {
      activations.values(0, first) = reduce_rows(layer.weight + first * layer.in_features,
                                                 layer.out_features - first, layer.in_features, multiply);
      for (int row = 1; row < kTileRows; ++row) activations.values(row, first) = Vec{};
    }
  }

  // Writes the product of the packed activations at `packed_boundary` and `right` to one panel.
  __attribute__((noinline)) void multiply_panel(int packed_boundary, Index column,
                                                ColumnOperand right) const {
    const RowOperand left = get_packed_rows(packed_boundary);
    const Matrix panel = activations.values.submatrix(0, column);
    for (Index row = 0, end = row_count; row < end; row += kTileRows) {
      Tile tile = {};
      multiply_tile<Int16>(tile, left, row, right);
      UNROLLED_FOR (int i = 0; i < kTileRows; ++i) {
        panel(row + i, 0) = tile[i][0];
        panel(row + i, kLanes) = tile[i][1];
      }
    }
  }

  __attribute__((noinline)) void accumulate_weight_grad(int index, Index column, ColumnOperand grad) const {
    const Index in_features = get_layer(index).in_features,
                entry_count = count_entries<Int16>(get_padded_row_count());
    const Index height = min(kPanel, get_layer(index).out_features - column);
    float* const grad_weight = get_layer(index).grad_weight + column * in_features;
    for (Index feature = 0; feature < in_features; feature += kPanel) {
      const ColumnOperand input = caches[index].input.from_column(feature);
      for (Index first = 0; first < height; first += kTileRows) {
        Tile tile = {};
        multiply_transposed_tile<Int16>(tile, grad, first, input, entry_count);
        UNROLLED_FOR (int i = 0; i < kTileRows; ++i) {
          UNROLLED_FOR (int s = 0; s < 2; ++s) {
            const Index count = first + i < height ? in_features - feature - s * kLanes : 0;
            float* target = grad_weight + (first + i) * in_features + feature + s * kLanes;
            store_if_any(target, load_or_zero(target, count) + tile[i][s], count);
          }
        }
      }
    }
  }
};

}  // namespace
