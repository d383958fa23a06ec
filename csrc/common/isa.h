// Run-time dispatch. Each kernel source defines one table of functions per instruction set.
#pragma once

#include <string>
#include <vector>

enum class Isa { baseline, avx2, avx512, avx512_bf16 };

Isa get_current_isa();
std::string get_current_isa_name();
std::vector<std::string> list_supported_isas();  // best last
void select_isa(const std::string& name);

// DECLARE_TABLE(Type, name) declares each build's `name`, and `current_name()`, which picks among them.
#if defined(__x86_64__)
#define DECLARE_TABLE(Type, name)                                                             \
  namespace baseline {                                                                        \
  extern const Type name;                                                                     \
  }                                                                                           \
  namespace avx2 {                                                                            \
  extern const Type name;                                                                     \
  }                                                                                           \
  namespace avx512 {                                                                          \
  extern const Type name;                                                                     \
  }                                                                                           \
  namespace avx512_bf16 {                                                                     \
  extern const Type name;                                                                     \
  }                                                                                           \
  static inline const Type& current_##name() {                                                \
    const Type* tables[] = {&baseline::name, &avx2::name, &avx512::name, &avx512_bf16::name}; \
    return *tables[static_cast<int>(get_current_isa())];                                      \
  }
#else
#define DECLARE_TABLE(Type, name) \
  namespace baseline {            \
  extern const Type name;         \
  }                               \
  static inline const Type& current_##name() { return baseline::name; }
#endif
