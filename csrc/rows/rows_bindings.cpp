// Python bindings. divide_fast/ops/ validates the tensors and keeps them alive.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "rows/rows.h"

namespace {

using Address = std::uintptr_t;
using std::int64_t;

template <class T = float>
T* to_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// Returns the data of a contiguous float64 vector of `size` entries.
const double* get_doubles(const pybind11::buffer_info& vector, int64_t size) {
  if (!vector.item_type_is_equivalent_to<double>() || vector.ndim != 1 || vector.size != size ||
      (size > 1 && vector.strides[0] != sizeof(double)))
    throw pybind11::value_error("low, high, center and scale must be contiguous float64, one per column");
  return static_cast<const double*>(vector.ptr);
}

// NumPy arrays arrive through the buffer protocol, which is faster than their addresses.
void scale_columns(const pybind11::buffer& source, const pybind11::buffer& low, const pybind11::buffer& high,
                   const pybind11::buffer& center, const pybind11::buffer& scale, bool apply_sqrt,
                   float max_abs, Address target, int thread_count) {
  const pybind11::buffer_info matrix = source.request(),
                              vectors[] = {low.request(), high.request(), center.request(), scale.request()};
  const bool is_double = matrix.item_type_is_equivalent_to<double>();
  if (matrix.ndim != 2 || !(is_double || matrix.item_type_is_equivalent_to<float>()) ||
      !PyBuffer_IsContiguous(matrix.view(), 'C'))
    throw pybind11::value_error("source must be a contiguous float32 or float64 matrix");
  const int64_t count = matrix.shape[1];
  const ColumnScaling args{matrix.shape[0],
                           count,
                           matrix.ptr,
                           is_double,
                           get_doubles(vectors[0], count),
                           get_doubles(vectors[1], count),
                           get_doubles(vectors[2], count),
                           get_doubles(vectors[3], count),
                           apply_sqrt,
                           max_abs,
                           to_pointer(target)};
  const pybind11::gil_scoped_release without_gil;
  current_row_kernels().scale_columns(args, thread_count);
}

// Each block is the fields of ScaledBlock, in order.
void concatenate_scaled(int64_t row_count, const std::vector<std::tuple<Address, int64_t, float>>& blocks,
                        Address target, int thread_count) {
  std::vector<ScaledBlock> converted;
  for (const auto& [source, feature_count, scale] : blocks)
    converted.push_back({to_pointer(source), feature_count, scale});
  current_row_kernels().concatenate_scaled(
      {row_count, static_cast<int64_t>(converted.size()), converted.data(), to_pointer(target)},
      thread_count);
}

void compute_votes(int64_t row_count, int64_t neighbor_count, int64_t cluster_count, Address distances,
                   Address indices, Address memberships, float bandwidth, float exponent,
                   Address probabilities, int thread_count) {
  current_row_kernels().compute_votes(
      {row_count, neighbor_count, cluster_count, to_pointer(distances), to_pointer<int64_t>(indices),
       to_pointer(memberships), bandwidth, exponent, to_pointer<double>(probabilities)},
      thread_count);
}

void compute_row_errors(int64_t row_count, int64_t feature_count, Address x, Address target, bool is_cosine,
                        Address grad_errors, Address result, int thread_count) {
  current_row_kernels().compute_row_errors({row_count, feature_count, to_pointer(x), to_pointer(target),
                                            is_cosine, to_pointer(grad_errors), to_pointer(result)},
                                           thread_count);
}

}  // namespace

void bind_rows(pybind11::module_& module) {
  using namespace pybind11::literals;
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("scale_columns", &scale_columns, "source"_a, "low"_a, "high"_a, "center"_a, "scale"_a,
             "apply_sqrt"_a, "max_abs"_a, "target"_a, "thread_count"_a);
  module.def("concatenate_scaled", &concatenate_scaled, "row_count"_a, "blocks"_a, "target"_a,
             "thread_count"_a, without_gil);
  module.def("compute_votes", &compute_votes, "row_count"_a, "neighbor_count"_a, "cluster_count"_a,
             "distances"_a, "indices"_a, "memberships"_a, "bandwidth"_a, "exponent"_a, "probabilities"_a,
             "thread_count"_a, without_gil);
  module.def("compute_row_errors", &compute_row_errors, "row_count"_a, "feature_count"_a, "x"_a, "target"_a,
             "is_cosine"_a, "grad_errors"_a, "result"_a, "thread_count"_a, without_gil);
}
