// Scratch memory for one call.
#pragma once

#include <cstddef>
#include <cstdint>

class Pages;

// Borrows a bounded buffer from a process-wide pool, since page faults cost more than a small batch. The pool
// is not thread-local, so no destructor runs at thread exit.
class Workspace {
 public:
  Workspace() = default;
  Workspace(const Workspace&) = delete;
  ~Workspace();

  // Uninitialized, aligned to a cache line, and valid until the Workspace is destroyed. Throws
  // std::bad_alloc.
  float* allocate_floats(std::int64_t count);

 private:
  // Raw pointers: this header is compiled for every instruction set, and the linker would merge the
  // instantiations of a smart pointer.
  Pages* pooled_ = nullptr;
  Pages* overflow_ = nullptr;  // a linked list of the allocations that did not fit in `pooled_`
  std::size_t used_ = 0;
};
