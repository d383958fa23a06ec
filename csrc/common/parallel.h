// Threads. They come from the OpenMP runtime that torch has already loaded: a pool of our own would
// compete with its spinning workers, and a second runtime can crash the process. The module links to no
// runtime; divide_fast/native.py passes it the entry points of torch's.
#pragma once

#include <atomic>
#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

// Either `gomp_parallel` or the three `kmpc` functions are set. Intel's runtime on Windows has only the
// latter.
struct OpenMpRuntime {
  int (*get_thread_index)() = nullptr;
  int (*get_thread_count)() = nullptr;
  void (*gomp_parallel)(void (*body)(void*), void* data, unsigned thread_count, unsigned flags) = nullptr;
  std::int32_t (*kmpc_global_thread_num)(void* location) = nullptr;
  void (*kmpc_push_num_threads)(void* location, std::int32_t global_thread,
                                std::int32_t thread_count) = nullptr;
  void (*kmpc_fork_call)(void* location, std::int32_t argument_count,
                         void (*body)(std::int32_t*, std::int32_t*, void*), ...) = nullptr;
};

// Until this is called, kernels run on one thread.
void set_openmp_runtime(const OpenMpRuntime& entry_points);

// Whether the calling thread currently runs its short regions alone, because other processes occupy the
// cores.
bool is_threading_suspended();

using RegionBody = void (*)(const void* data, int thread_index, int team_size);
// `previous_work` is the total thread time of the previous run of `body`, in nanoseconds. It is updated.
void run_on_team(int thread_count, RegionBody body, const void* data,
                 std::atomic<std::int64_t>& previous_work);

namespace {

// Sets flush-to-zero on this thread for the object's lifetime.
struct FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

// Calls body(thread_index, team_size) on each of at most `thread_count` threads, with denormals flushed. The
// team size varies with the load on the machine, so no result may depend on it.
template <class Body>
void run_parallel_region(int thread_count, const Body& body) {
  // The mode is set inside the region: a thread that starts there would inherit the caller's permanently.
  const auto run_body = [](const void* data, int thread_index, int team_size) {
    [[maybe_unused]] FlushDenormals flush;
    (*static_cast<const Body*>(data))(thread_index, team_size);
  };
  static std::atomic<std::int64_t> previous_work{0};
  run_on_team(thread_count, run_body, &body, previous_work);
}

// Calls body(begin, end) on one chunk of [0, size) per thread, cut at multiples of `grain`.
template <class Body>
void parallel_for(std::int64_t size, std::int64_t grain, int thread_count, const Body& body) {
  const std::int64_t grains = (size + grain - 1) / grain;
  run_parallel_region(grains > 1 ? thread_count : 1, [&](int thread_index, int team_size) {
    const std::int64_t begin = grains * thread_index / team_size * grain,
                       end = grains * (thread_index + 1) / team_size * grain;
    if (begin < end) body(begin, end < size ? end : size);
  });
}

}  // namespace
