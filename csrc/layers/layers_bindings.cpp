// Python bindings. divide_fast/ops/layers/ validates the tensors and keeps them alive.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <vector>

#include "layers/layers.h"

namespace py = pybind11;
using namespace py::literals;
using std::int64_t;

namespace {

using Address = std::uintptr_t;

float* as_floats(Address address) { return reinterpret_cast<float*>(address); }

Layer make_layer(int64_t in_features, int64_t out_features, Address weight, Address scale, Address shift,
                 Address running, Address grad_weight, Address grad_scale, Address grad_shift, bool activate,
                 float dropout) {
  return {in_features,
          out_features,
          as_floats(weight),
          as_floats(scale),
          as_floats(shift),
          as_floats(running),
          as_floats(grad_weight),
          as_floats(grad_scale),
          as_floats(grad_shift),
          activate,
          dropout};
}

Mlp make_mlp(const std::vector<Layer>& layers, float momentum, float epsilon) {
  if (layers.empty() || layers.size() > Mlp::kMaxLayers)
    throw py::value_error("an MLP must have 1 to 8 layers");
  Mlp mlp{{}, static_cast<int>(layers.size()), momentum, epsilon};
  std::copy(layers.begin(), layers.end(), mlp.layers);
  return mlp;
}

MlpCall make_call(const Mlp& mlp, int64_t row_count, Address mask, Address source, Address target,
                  Address cache, bool frozen, std::uint32_t seed) {
  return {&mlp,
          row_count,
          reinterpret_cast<bool*>(mask),
          as_floats(source),
          as_floats(target),
          as_floats(cache),
          frozen,
          seed};
}

void run_inference(const Mlp& mlp, int64_t row_count, Address mask, Address source, Address target,
                   int thread_count) {
  current_layer_kernels().run_inference(make_call(mlp, row_count, mask, source, target, 0, true, 0),
                                        thread_count);
}

void normalize_rows(int64_t row_count, int64_t feature_count, Address source, Address target, float epsilon,
                    float scale, int thread_count) {
  current_layer_kernels().normalize_rows(
      {row_count, feature_count, as_floats(source), as_floats(target), epsilon, scale, thread_count});
}

void apply_adam(int64_t size, int64_t ema_size, Address weights, Address exp_avg, Address exp_avg_sq,
                Address ema, Address grad, float step_size, float beta1, float beta2, float epsilon,
                float momentum, int thread_count) {
  current_layer_kernels().apply_adam({size, ema_size, as_floats(weights), as_floats(exp_avg),
                                      as_floats(exp_avg_sq), as_floats(ema), as_floats(grad), step_size,
                                      beta1, beta2, epsilon, momentum, thread_count});
}

}  // namespace

void bind_layers(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<Layer>(module, "Layer")
      .def(py::init(&make_layer), "in_features"_a, "out_features"_a, "weight"_a, "scale"_a, "shift"_a,
           "running"_a, "grad_weight"_a, "grad_scale"_a, "grad_shift"_a, "activate"_a, "dropout"_a);
  py::class_<Mlp>(module, "Mlp")
      .def(py::init(&make_mlp), "layers"_a, "momentum"_a, "epsilon"_a)
      .def("get_cache_size", [](const Mlp& mlp, int64_t row_count) {
        return current_layer_kernels().get_cache_size(mlp, row_count);
      });
  py::class_<MlpCall>(module, "MlpCall")
      .def(py::init(&make_call), "mlp"_a, "row_count"_a, "mask"_a, "source"_a, "target"_a, "cache"_a,
           "frozen"_a, "seed"_a);

  module.def(
      "run_mlp_forward",
      [](const std::vector<MlpCall>& calls, int thread_count) {
        current_layer_kernels().run_forward(calls.data(), calls.size(), thread_count);
      },
      "calls"_a, "thread_count"_a, without_gil);
  module.def(
      "run_mlp_backward",
      [](const std::vector<MlpCall>& calls, int thread_count) {
        current_layer_kernels().run_backward(calls.data(), calls.size(), thread_count);
      },
      "calls"_a, "thread_count"_a, without_gil);
  module.def("run_mlp_inference", &run_inference, "mlp"_a, "row_count"_a, "mask"_a, "source"_a, "target"_a,
             "thread_count"_a, without_gil);
  module.def("normalize_rows", &normalize_rows, "row_count"_a, "feature_count"_a, "source"_a, "target"_a,
             "epsilon"_a, "scale"_a, "thread_count"_a, without_gil);
  module.def("apply_adam", &apply_adam, "size"_a, "ema_size"_a, "weights"_a, "exp_avg"_a, "exp_avg_sq"_a,
             "ema"_a, "grad"_a, "step_size"_a, "beta1"_a, "beta2"_a, "epsilon"_a, "momentum"_a,
             "thread_count"_a, without_gil);
}
