// The loss kernels as Python functions. divide_fast/ops/cpu_backend.py validates the arguments, and owns the
// memory at each address.
#include <pybind11/pybind11.h>

#include <numeric>
#include <tuple>

#include "loss/contrastive.h"
#include "loss/loss.h"

namespace {

namespace py = pybind11;
using namespace py::literals;
using Address = std::uintptr_t;
using std::int64_t;

// The fields of InputMatrix, in order. A tuple converts several times faster than a bound class.
using MatrixTuple = std::tuple<Address, int64_t, int64_t, bool>;

template <class T = float>
T* to_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

InputMatrix to_matrix(const MatrixTuple& matrix) {
  const auto [address, rows, feature_count, bf16] = matrix;
  return {to_pointer<const void>(address), rows, feature_count, bf16};
}

WalkSettings make_walk_settings(double sigma, bool exact_distances, int64_t steps, int strategy) {
  return {sigma, exact_distances, steps, static_cast<Strategy>(strategy)};
}

}  // namespace

void bind_loss(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<WalkSettings>(module, "WalkSettings")
      .def(py::init(&make_walk_settings), "sigma"_a, "exact_distances"_a, "steps"_a, "strategy"_a);

  module.def(
      "compute_forward",
      [](MatrixTuple query, MatrixTuple key, MatrixTuple graph, MatrixTuple negatives, Address mask,
         double temperature, double alpha, const WalkSettings& walk, int thread_count, Address loss,
         Address query_row_grad, Address temperature_row_grad, Address lse, Address mean_loss) {
        current_loss_kernels().forward({to_matrix(query), to_matrix(key), to_matrix(graph),
                                        to_matrix(negatives), temperature, alpha, walk, thread_count},
                                       to_pointer<std::uint8_t>(mask),
                                       {to_pointer(loss), to_pointer(query_row_grad),
                                        to_pointer(temperature_row_grad), to_pointer(lse)});
        const int64_t row_count = to_matrix(query).rows;
        *to_pointer(mean_loss) =
            std::accumulate(to_pointer(loss), to_pointer(loss) + row_count, 0.0) / row_count;
      },
      "query"_a, "key"_a, "graph"_a, "negatives"_a, "mask"_a, "temperature"_a, "alpha"_a, "walk"_a,
      "thread_count"_a, "loss"_a, "query_row_grad"_a, "temperature_row_grad"_a, "lse"_a, "mean_loss"_a,
      without_gil);

  module.def(
      "compute_key_grads",
      [](MatrixTuple query, MatrixTuple key, MatrixTuple graph, MatrixTuple negatives, Address mask,
         double temperature, double alpha, const WalkSettings& walk, int thread_count, Address weights,
         Address lse, Address key_grad, Address negatives_grad) {
        current_loss_kernels().compute_key_grads(
            {to_matrix(query), to_matrix(key), to_matrix(graph), to_matrix(negatives), temperature, alpha,
             walk, thread_count},
            to_pointer<std::uint8_t>(mask), to_pointer(weights), to_pointer(lse), to_pointer(key_grad),
            to_pointer(negatives_grad));
      },
      "query"_a, "key"_a, "graph"_a, "negatives"_a, "mask"_a, "temperature"_a, "alpha"_a, "walk"_a,
      "thread_count"_a, "weights"_a, "lse"_a, "key_grad"_a, "negatives_grad"_a, without_gil);

  module.def(
      "compute_loss_and_grads",
      [](MatrixTuple query, MatrixTuple key, MatrixTuple negatives, Address mask, Address labels,
         Address positive_counts, Address row_weights, double loss_weight, double logit_scale, bool symmetric,
         bool batch_negatives, bool partial_cache, int thread_count, Address row_losses, Address loss,
         Address query_grad, Address key_grad, Address negatives_grad, Address logit_scale_grad) {
        current_contrastive_kernels().compute_loss_and_grads(
            {to_matrix(query), to_matrix(key), to_matrix(negatives), to_pointer<std::uint8_t>(mask),
             to_pointer<std::int32_t>(labels), to_pointer(positive_counts), to_pointer(row_weights),
             loss_weight, logit_scale, symmetric, batch_negatives, partial_cache, thread_count},
            {to_pointer(row_losses), to_pointer(loss), to_pointer(query_grad), to_pointer(key_grad),
             to_pointer(negatives_grad), to_pointer(logit_scale_grad)});
      },
      "query"_a, "key"_a, "negatives"_a, "mask"_a, "labels"_a, "positive_counts"_a, "row_weights"_a,
      "loss_weight"_a, "logit_scale"_a, "symmetric"_a, "batch_negatives"_a, "partial_cache"_a,
      "thread_count"_a, "row_losses"_a, "loss"_a, "query_grad"_a, "key_grad"_a, "negatives_grad"_a,
      "logit_scale_grad"_a, without_gil);

  module.def(
      "compute_transition_matrix",
      [](MatrixTuple z, const WalkSettings& walk, Address result, int thread_count) {
        current_loss_kernels().compute_transition_matrix(to_matrix(z), walk, to_pointer(result),
                                                         thread_count);
      },
      "z"_a, "walk"_a, "result"_a, "thread_count"_a, without_gil);

  module.def(
      "multiply_affinity",
      [](MatrixTuple z, MatrixTuple x, Address mask, const WalkSettings& walk, int64_t start, int64_t stop,
         Address cache, bool cache_filled, Address product, Address sums, int thread_count) {
        current_loss_kernels().multiply_affinity({to_matrix(z), to_matrix(x), to_pointer<std::uint8_t>(mask),
                                                  walk, start, stop, to_pointer(cache), cache_filled,
                                                  to_pointer(product), to_pointer(sums), thread_count});
      },
      "z"_a, "x"_a, "mask"_a, "walk"_a, "start"_a, "stop"_a, "cache"_a, "cache_filled"_a, "product"_a,
      "sums"_a, "thread_count"_a, without_gil);

  module.def(
      "compute_displacement",
      [](MatrixTuple z, MatrixTuple x, Address mask, const WalkSettings& walk, bool transposed,
         Address result, int thread_count) {
        current_loss_kernels().compute_displacement({to_matrix(z), to_matrix(x),
                                                     to_pointer<std::uint8_t>(mask), walk, transposed,
                                                     to_pointer(result), thread_count});
      },
      "z"_a, "x"_a, "mask"_a, "walk"_a, "transposed"_a, "result"_a, "thread_count"_a, without_gil);

  module.def(
      "find_nearest_rows",
      [](MatrixTuple z, Address mask, int64_t start, int64_t stop, Address result, int thread_count) {
        current_loss_kernels().find_nearest_rows(to_matrix(z), to_pointer<std::uint8_t>(mask), start, stop,
                                                 to_pointer<int64_t>(result), thread_count);
      },
      "z"_a, "mask"_a, "start"_a, "stop"_a, "result"_a, "thread_count"_a, without_gil);

  module.def("get_affinity_cache_size", &get_affinity_cache_size, "column_count"_a, "row_count"_a);
}
