// The Python module. Tensors arrive as addresses, so that one build serves every version of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/isa.h"
#include "common/parallel.h"

void bind_layers(pybind11::module_& module);
void bind_loss(pybind11::module_& module);
void bind_knn(pybind11::module_& module);
void bind_rows(pybind11::module_& module);

namespace {

using Address = std::uintptr_t;

template <class Function>
void assign_address(Function*& function, Address address) {
  function = reinterpret_cast<Function*>(address);
}

void use_openmp(Address get_thread_index, Address get_thread_count, Address gomp_parallel,
                Address kmpc_global_thread_num, Address kmpc_push_num_threads, Address kmpc_fork_call) {
  OpenMpRuntime runtime;
  assign_address(runtime.get_thread_index, get_thread_index);
  assign_address(runtime.get_thread_count, get_thread_count);
  assign_address(runtime.gomp_parallel, gomp_parallel);
  assign_address(runtime.kmpc_global_thread_num, kmpc_global_thread_num);
  assign_address(runtime.kmpc_push_num_threads, kmpc_push_num_threads);
  assign_address(runtime.kmpc_fork_call, kmpc_fork_call);
  set_openmp_runtime(runtime);
}

}  // namespace

// No function needs the GIL: each call has its own scratch memory, and the OpenMP runtime is set at import.
PYBIND11_MODULE(_C, module, pybind11::mod_gil_not_used()) {
  using namespace pybind11::literals;
  module.def("current_isa", &get_current_isa_name);
  module.def("supported_isas", &list_supported_isas);
  module.def("select_isa", &select_isa, "name"_a);
  module.def("use_openmp", &use_openmp, "get_thread_index"_a, "get_thread_count"_a, "gomp_parallel"_a = 0,
             "kmpc_global_thread_num"_a = 0, "kmpc_push_num_threads"_a = 0, "kmpc_fork_call"_a = 0);
  module.def("is_threading_suspended", &is_threading_suspended);
  bind_layers(module);
  bind_loss(module);
  bind_knn(module);
  bind_rows(module);
}
