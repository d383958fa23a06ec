// Python bindings. divide_fast/ops/knn.py and kmeans.py validate the tensors and keep them alive.
#include <pybind11/pybind11.h>

#include "knn/knn.h"

namespace {

using Address = std::uintptr_t;
using std::int64_t;

float* as_floats(Address address) { return reinterpret_cast<float*>(address); }

void compute_top_k(int64_t query_count, int64_t key_count, int64_t feature_count, int64_t k, Address queries,
                   Address keys, Address key_bias, bool is_euclidean, Address scores, Address indices,
                   int thread_count) {
  current_knn_kernels().compute_top_k({query_count, key_count, feature_count, k, as_floats(queries),
                                       as_floats(keys), as_floats(key_bias), is_euclidean, as_floats(scores),
                                       reinterpret_cast<int64_t*>(indices), thread_count});
}

void assign_to_centers(int64_t point_count, int64_t feature_count, int64_t run_count, int64_t k,
                       Address points, Address weights, Address centers, Address labels, Address scores,
                       Address sums, Address totals, int thread_count) {
  current_knn_kernels().assign_to_centers({point_count, feature_count, run_count, k, as_floats(points),
                                           as_floats(weights), as_floats(centers),
                                           reinterpret_cast<int64_t*>(labels), as_floats(scores),
                                           as_floats(sums), as_floats(totals), thread_count});
}

}  // namespace

void bind_knn(pybind11::module_& module) {
  using namespace pybind11::literals;
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("compute_top_k", &compute_top_k, "query_count"_a, "key_count"_a, "feature_count"_a, "k"_a,
             "queries"_a, "keys"_a, "key_bias"_a, "is_euclidean"_a, "scores"_a, "indices"_a, "thread_count"_a,
             without_gil);
  module.def("assign_to_centers", &assign_to_centers, "point_count"_a, "feature_count"_a, "run_count"_a,
             "k"_a, "points"_a, "weights"_a, "centers"_a, "labels"_a, "scores"_a, "sums"_a, "totals"_a,
             "thread_count"_a, without_gil);
}
