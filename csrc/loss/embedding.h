// Normalized rows, in the layouts that the products read.
#pragma once

#include <initializer_list>

#include "common/tasks.h"
#include "loss/loss.h"

namespace {

// If no base-2 logit can exceed this, exponentials are summed without a running maximum.
constexpr float kMaxUnshiftedLogit = 50;

// Calls body<F>() with bf16 operands if the CPU multiplies them and every present input is bf16.
template <class Body>
void dispatch_format([[maybe_unused]] std::initializer_list<InputMatrix> inputs, const Body& body,
                     [[maybe_unused]] bool allow_bf16 = true) {
#if defined(__AVX512BF16__)
  for (const InputMatrix& input : inputs) allow_bf16 &= !input.data || input.bf16;
  if (allow_bf16) return body.template operator()<kBf16>();
#endif
  body.template operator()<kFp32>();
}

// Rows of a caller's matrix. Absent rows, which are masked or past the end, read as zero.
struct RowReader {
  InputMatrix input;
  const std::uint8_t* mask = nullptr;

  bool is_present(Index row) const { return row < input.rows && (!mask || mask[row]); }

  INLINE Vec read(Index row, Index column) const {
    if (!is_present(row)) return Vec{};
    const Index offset = row * input.feature_count + column, count = input.feature_count - column;
    return input.bf16 ? load(static_cast<const Bf16*>(input.data) + offset, count)
                      : load(static_cast<const float*>(input.data) + offset, count);
  }

  // A power of two that brings the row's largest entry near 1.
  float compute_rescaling(Index row) const {
    Vec lane_max_abs{};
    for (Index column = 0; column < input.feature_count; column += kLanes)
      lane_max_abs = clamp_min(lane_max_abs, (Vec)((UintVec)read(row, column) & 0x7fffffff));
    float max_abs = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      max_abs = lane_max_abs[lane] > max_abs ? lane_max_abs[lane] : max_abs;
    return max_abs > 0 && max_abs < kInfinity ? __builtin_ldexpf(2, -__builtin_ilogbf(max_abs)) : 1;
  }
};

// One of the stacked query sets.
inline RowReader make_query_set_reader(const LossInputs& inputs, Index set) {
  InputMatrix input = inputs.query;
  input.rows = inputs.key.rows;
  input.data =
      static_cast<const char*>(input.data) + set * input.rows * input.feature_count * (input.bf16 ? 2 : 4);
  return {input};
}

template <Format F>
struct Embedding {
  Index rows = 0, feature_count = 0;
  Matrix normalized;  // rows x feature_count, in fp32
  Matrix transposed;  // its transpose, as an operand. bf16 rows are left unscaled, which keeps their products
                      // exact
  float* product_scale;  // per row: converts a product of `transposed` to one of normalized rows
  float* inverse_norm;   // per row: 1 / norm, or 0 for a zero row
  float* bias;           // per row: 0, or -infinity for an absent row

  Embedding() = default;
  Embedding(Context& context, Index rows, Index feature_count)
      : rows(rows),
        feature_count(feature_count),
        normalized(context.allocate_matrix(rows, feature_count)),
        transposed(context.allocate_matrix(pad_to_lanes(feature_count) / F, rows)),
        product_scale(context.allocate_floats(pad_to_lanes(rows))),
        inverse_norm(context.allocate_floats(pad_to_lanes(rows))),
        bias(context.allocate_floats(pad_to_lanes(rows))) {}

  Embedding(Context& context, const RowReader& reader)
      : Embedding(context, reader.input.rows, reader.input.feature_count) {
    context.run_tiles(rows, [&](Range range, int) { fill(range.begin, reader, range); });
  }

  // Normalizes `range` of `reader` into the rows from `first_row` on.
  void fill(Index first_row, const RowReader& reader, Range range) const {
    for (Index i = 0; i < range.size(); i += kLanes) fill_strip(first_row + i, reader, range.begin + i);
  }

  // Dot products of rows `row_range` with rows `column_range` of `other`, without `product_scale`.
  template <class Term = Dot<F>>
  void compute_products(Matrix result, Range row_range, const Embedding& other, Range column_range,
                        PrefetchTarget prefetch = {}) const {
    matmul<Term>(result, transposed.submatrix(0, row_range.begin),
                 other.transposed.submatrix(0, column_range.begin), row_range.size(), column_range.size(),
                 packed_row_count<F>(feature_count), false, prefetch);
  }

  // The products of `range` with itself. They are symmetric, so only half is computed.
  void compute_symmetric_products(Matrix result, Range range) const {
    constexpr Index kBlock = kBlockStrips * kLanes;
    for (Index j = 0; j < range.size(); j += kBlock) {
      const Range columns{range.begin + j, min(range.end, range.begin + j + kBlock)};
      compute_products(result.submatrix(0, j), {range.begin, columns.end}, *this, columns);
      pack_transposed<kFp32>(result.submatrix(j, 0), result.submatrix(0, j), j, columns.size());
    }
  }

  PrefetchTarget make_prefetch_target(Range range) const {
    return {transposed.submatrix(0, range.begin), packed_row_count<F>(feature_count), range.size()};
  }

  // Apply `product_scale` for the rows along the lanes, and for the row that is constant across them.
  INLINE Vec get_strip_scales(Index row, float scale) const {
    return F == kBf16 ? vec_at(product_scale + row) * scale : splat(scale);
  }
  INLINE Vec apply_row_scale(Vec product, Index row) const {
    return F == kBf16 ? product * product_scale[row] : product;
  }

 private:
  // Copies kLanes rows into both layouts, and returns their squared norms.
  template <bool Rescaled>
  INLINE Vec copy_strip(Index row, const RowReader& reader, Index first_row, Vec rescaling) const {
    Vec squared_norms{};
    for (Index column = 0; column < feature_count; column += kLanes) {
      Vec block[kLanes];
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        block[i] = reader.read(first_row + i, column);
        if constexpr (Rescaled) block[i] *= rescaling[i];
      }
      store_rows<kFp32>(normalized, row, column, block);
      transpose(block);
      store_rows<F>(transposed, column, row, block);
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) block[i] *= block[i];
      squared_norms += sum_rows(block);
    }
    return squared_norms;
  }

  void fill_strip(Index row, const RowReader reader, Index first_row) const {
    Vec rescaling = splat(1), squared_norms = copy_strip<false>(row, reader, first_row, rescaling);
    bool needs_rescaling = false;
    for (int i = 0; i < kLanes; ++i) {
      const bool is_present = reader.is_present(first_row + i);
      bias[row + i] = is_present ? 0 : -kInfinity;
      if (is_present && !(squared_norms[i] > 1e-20f && squared_norms[i] < 1e20f)) {
        rescaling[i] = reader.compute_rescaling(first_row + i);
        needs_rescaling = true;
      }
    }
    if (needs_rescaling) squared_norms = copy_strip<true>(row, reader, first_row, rescaling);

    const Vec scale = squared_norms == 0          ? Vec{}
                      : squared_norms < kInfinity ? 1 / sqrt(squared_norms)
                                                  : splat(__builtin_nanf(""));
    vec_at(product_scale + row) = scale;
    vec_at(inverse_norm + row) = scale * rescaling;
    for (Index column = 0; column < feature_count; column += kLanes) {
      Vec *rows = &normalized(row, column), *strip = &transposed(column / F, row);
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        rows[i] *= product_scale[row + i];
        if constexpr (F == kFp32) strip[i] *= scale;
      }
    }
  }
};

// Rows of `x` into the same rows of an operand.
template <Format F>
void pack_rows(Matrix operand, Matrix x, Range rows, Index feature_count) {
  for (Index column = 0; column < feature_count; column += kLanes) {
    for (Index row = rows.begin; row < rows.end; row += kLanes) {
      Vec block[kLanes];
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) block[i] = x(row + i, column);
      store_rows<F>(operand, row, column, block);
    }
  }
}

// Returns `x` as an operand in format F.
template <Format F>
Matrix pack_operand(Context& context, Matrix x, Index rows, Index feature_count) {
  if constexpr (F == kFp32) return x;
  const Matrix operand = context.allocate_matrix(pad_to_lanes(rows) / F, feature_count);
  context.run_tiles(rows, [&](Range range, int) { pack_rows<F>(operand, x, range, feature_count); });
  return operand;
}

// The dot product of each of kLanes rows of a with the same row of b.
INLINE Vec compute_row_dots(Matrix a, Matrix b, Index feature_count) {
  Vec sums[kLanes] = {};
  for (Index column = 0; column < feature_count; column += kLanes)
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) sums[i] += a(i, column) * b(i, column);
  return reduce_each_row(sums);
}

// Backpropagates the gradients of kLanes unit rows through the normalization, into `count` rows of `result`.
// Returns the component along each row, which the normalization removes.
inline Vec write_input_grad(float* result, Index count, Matrix gradient, Matrix normalized, Vec inverse_norm,
                            Index feature_count) {
  const Vec radial_grad = compute_row_dots(gradient, normalized, feature_count);
  for (Index column = 0; column < feature_count; column += kLanes) {
    const Vec *grads = &gradient(0, column), *rows = &normalized(0, column);
    for (Index i = 0; i < min(count, kLanes); ++i) {
      const Vec tangent = (grads[i] - radial_grad[i] * rows[i]) * inverse_norm[i];
      store(result + i * feature_count + column, inverse_norm[i] == 0 ? Vec{} : tangent,
            feature_count - column);
    }
  }
  return radial_grad;
}

}  // namespace
