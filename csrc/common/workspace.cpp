#include "common/workspace.h"

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <sys/mman.h>
#endif

#include <atomic>
#include <new>
#include <utility>

namespace {

constexpr std::size_t kCacheLineBytes = 64, kHugePageBytes = 2 << 20, kPooledBytes = 96 << 20;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

// Idle buffers, or null. Atomic slots need no destructor, and no lock that a forked child could inherit.
std::atomic<Pages*> pool[16];

}  // namespace

// An anonymous mapping. Unlike memory from malloc, it returns to the operating system on destruction.
class Pages {
 public:
  explicit Pages(std::size_t bytes, Pages* next = nullptr)
      : size(round_up(bytes, kHugePageBytes)), next(next) {
#if defined(_WIN32)
    mapping_ = VirtualAlloc(nullptr, size + kHugePageBytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!mapping_) throw std::bad_alloc();
#else
    mapping_ =
        mmap(nullptr, size + kHugePageBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
#endif
    data = reinterpret_cast<char*>(round_up(reinterpret_cast<std::uintptr_t>(mapping_), kHugePageBytes));
#if defined(MADV_HUGEPAGE)
    madvise(data, size, MADV_HUGEPAGE);
#endif
  }
  Pages(const Pages&) = delete;
  ~Pages() {
#if defined(_WIN32)
    VirtualFree(mapping_, 0, MEM_RELEASE);
#else
    munmap(mapping_, size + kHugePageBytes);
#endif
  }

  const std::size_t size;
  Pages* const next;
  char* data;

 private:
  void* mapping_;
};

namespace {

Pages* acquire_buffer() {
  for (auto& slot : pool)
    if (Pages* buffer = slot.exchange(nullptr)) return buffer;
  return new Pages(kPooledBytes);  // untouched pages take no memory
}

void release_buffer(Pages* buffer) {
  for (auto& slot : pool)
    if (Pages* expected = nullptr; slot.compare_exchange_strong(expected, buffer)) return;
  delete buffer;
}

}  // namespace

float* Workspace::allocate_floats(std::int64_t count) {
  const std::size_t bytes = round_up(count * sizeof(float), kCacheLineBytes);
  if (used_ + bytes > kPooledBytes) {
    overflow_ = new Pages(bytes, overflow_);
    return reinterpret_cast<float*>(overflow_->data);
  }
  if (!pooled_) pooled_ = acquire_buffer();
  used_ += bytes;
  return reinterpret_cast<float*>(pooled_->data + used_ - bytes);
}

Workspace::~Workspace() {
  if (pooled_) release_buffer(pooled_);
  while (overflow_) delete std::exchange(overflow_, overflow_->next);
}
