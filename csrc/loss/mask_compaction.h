// Compacts the unmasked rows, so that masked rows cost no arithmetic.
#pragma once

#include <initializer_list>

#include "common/tasks.h"
#include "loss/loss.h"

namespace {

// Arrays here stack one or more sets of n rows. Without masked rows, nothing is moved.
class MaskCompaction {
 public:
  MaskCompaction(const std::uint8_t* mask, Index n) : mask_(mask), n_(n), count_(mask ? 0 : n) {
    for (Index i = 0; mask && i < n; ++i) count_ += mask[i] != 0;
  }

  Index count() const { return count_; }

  InputMatrix gather(Context& context, const InputMatrix& input) const {
    if (count_ == n_ || !input.data) return input;
    const Index sets = input.rows / n_, bytes = input.feature_count * (input.bf16 ? 2 : 4);
    auto* const rows = reinterpret_cast<char*>(context.allocate_floats(sets * count_ * input.feature_count));
    const auto* source = static_cast<const char*>(input.data);
    char* target = rows;
    for (Index set = 0; set < sets; ++set) {
      for (Index i = 0; i < n_; ++i, source += bytes) {
        if (!mask_[i]) continue;
        std::memcpy(target, source, bytes);
        target += bytes;
      }
    }
    return {rows, sets * count_, input.feature_count, input.bf16};
  }

  // One 32-bit value per row.
  template <class T>
  const T* gather(Context& context, const T* values, Index rows) const {
    static_assert(sizeof(T) == sizeof(float));
    return static_cast<const T*>(gather(context, InputMatrix{values, rows, 1, false}).data);
  }

  LossInputs gather(Context& context, LossInputs inputs) const {
    for (InputMatrix* input : {&inputs.query, &inputs.key, &inputs.graph}) *input = gather(context, *input);
    return inputs;
  }

  // Moves the compacted results at the front of `rows` to their original indices, and zeroes masked rows.
  void scatter(float* rows, Index sets, Index feature_count) const {
    if (count_ == n_ || !rows) return;
    const float* source = rows + sets * count_ * feature_count;
    for (Index set = sets - 1; set >= 0; --set) {
      for (Index i = n_ - 1; i >= 0; --i) {
        float* target = rows + (set * n_ + i) * feature_count;
        if (mask_[i]) source -= feature_count;
        for (Index column = 0; column < feature_count; column += kLanes)
          store(target + column, mask_[i] ? load(source + column, feature_count - column) : Vec{},
                feature_count - column);
      }
    }
  }

 private:
  const std::uint8_t* const mask_;
  const Index n_;
  Index count_;
};

}  // namespace
