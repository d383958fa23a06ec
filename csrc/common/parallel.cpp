#include "common/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <type_traits>

namespace {

using Clock = std::chrono::steady_clock;
using Nanoseconds = std::chrono::nanoseconds;
using namespace std::chrono_literals;

// A region with more work than a few time slices gains from threads on a busy machine too.
constexpr auto kMaxSuspendedWork = 15ms;

OpenMpRuntime runtime;

// A region ends when its last thread does. If other processes occupy the cores, that takes a scheduler time
// slice however small the region is. This compares the time that regions saved with the time that they
// stalled, and suspends threading while the stalls dominate.
class ContentionMonitor {
 public:
  bool is_suspended(Clock::time_point now) const { return now < resume_time_; }

  // `work` is the sum over the threads, which estimates the duration on one thread.
  void record_region(Clock::time_point start, Clock::time_point end, Clock::duration work) {
    const Clock::duration saving = work - (end - start);
    if (saving < 0s && -saving < kMinStall) return;
    balance_ = std::min<Clock::duration>(balance_ + saving, kMaxBalance);
    if (balance_ >= 0s) return;
    resume_time_ = end + std::min<Clock::duration>(-saving * kSuspensionPerStall, kMaxSuspension);
    balance_ = 0s;
  }

 private:
  static constexpr auto kMinStall = 1ms;  // shorter delays are the wake-up latency of idle threads
  static constexpr auto kMaxBalance = 20ms, kMaxSuspension = 250ms;
  static constexpr int kSuspensionPerStall = 20;

  Clock::duration balance_ = kMaxBalance;
  Clock::time_point resume_time_;
};

// MinGW can free a thread's storage before it runs the destructors of the objects in it.
static_assert(std::is_trivially_destructible_v<ContentionMonitor>);
thread_local ContentionMonitor monitor;

struct Region {
  RegionBody body;
  const void* data;
  std::atomic<std::int64_t> work{0};  // in nanoseconds
};

void run_region_thread(void* argument) {
  Region& region = *static_cast<Region*>(argument);
  const Clock::time_point start = Clock::now();
  region.body(region.data, runtime.get_thread_index(), runtime.get_thread_count());
  region.work.fetch_add(Nanoseconds(Clock::now() - start).count(), std::memory_order_relaxed);
}

void fork_and_join(Region& region, int thread_count) {
  if (runtime.gomp_parallel) return runtime.gomp_parallel(run_region_thread, &region, thread_count, 0);
  // `ident_t` of the LLVM and Intel runtimes. Flag 2 is KMP_IDENT_KMPC.
  static struct {
    std::int32_t reserved_1 = 0, flags = 2, reserved_2 = 0, reserved_3 = 0;
    const char* source = ";unknown;unknown;0;0;;";
  } location;
  runtime.kmpc_push_num_threads(&location, runtime.kmpc_global_thread_num(&location), thread_count);
  runtime.kmpc_fork_call(
      &location, 1, [](std::int32_t*, std::int32_t*, void* argument) { run_region_thread(argument); },
      &region);
}

}  // namespace

void set_openmp_runtime(const OpenMpRuntime& entry_points) { runtime = entry_points; }

bool is_threading_suspended() { return monitor.is_suspended(Clock::now()); }

void run_on_team(int thread_count, RegionBody body, const void* data,
                 std::atomic<std::int64_t>& previous_work) {
  if (thread_count == 1 || !runtime.get_thread_count) return body(data, 0, 1);
  const Clock::time_point start = Clock::now();
  if (monitor.is_suspended(start) && Nanoseconds(previous_work) < kMaxSuspendedWork) {
    body(data, 0, 1);
    previous_work.store(Nanoseconds(Clock::now() - start).count(), std::memory_order_relaxed);
    return;
  }
  Region region{body, data};
  fork_and_join(region, thread_count);
  previous_work.store(region.work, std::memory_order_relaxed);
  monitor.record_region(start, Clock::now(), Nanoseconds(region.work));
}
