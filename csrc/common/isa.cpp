#include "common/isa.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace {

const char* const names[] = {"baseline", "avx2", "avx512", "avx512_bf16"};

Isa detect_best_isa() {
#if defined(DIVIDE_FAST_EMULATE_AVX512)
  return Isa::avx512_bf16;
#elif defined(__x86_64__)
  // CPUID is read directly, since clang-cl does not link the library behind __builtin_cpu_supports.
  struct Registers {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  } basic, extended, extended_1;
  __get_cpuid(1, &basic.eax, &basic.ebx, &basic.ecx, &basic.edx);
  __get_cpuid_count(7, 0, &extended.eax, &extended.ebx, &extended.ecx, &extended.edx);
  __get_cpuid_count(7, 1, &extended_1.eax, &extended_1.ebx, &extended_1.ecx, &extended_1.edx);
  const auto has_all = [](unsigned bits, unsigned required) { return (bits & required) == required; };
  if (!has_all(basic.ecx, bit_OSXSAVE | bit_FMA) || !has_all(extended.ebx, bit_AVX2)) return Isa::baseline;

  // XCR0 lists the registers that the operating system saves.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;
  unsigned saved_state;
  __asm__ volatile("xgetbv" : "=a"(saved_state) : "c"(0) : "edx");
  if (!has_all(saved_state, kYmmState)) return Isa::baseline;
  if (!has_all(saved_state, kZmmState) ||
      !has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
    return Isa::avx2;
  return has_all(extended_1.eax, bit_AVX512BF16) && has_all(extended.ecx, bit_AVX512VNNI) ? Isa::avx512_bf16
                                                                                          : Isa::avx512;
#else
  return Isa::baseline;
#endif
}

std::atomic<Isa> selected{detect_best_isa()};

}  // namespace

Isa get_current_isa() { return selected; }

std::string get_current_isa_name() { return names[static_cast<int>(get_current_isa())]; }

std::vector<std::string> list_supported_isas() {
  return {names, names + static_cast<int>(detect_best_isa()) + 1};
}

void select_isa(const std::string& name) {
  const auto supported = list_supported_isas();
  const auto match = std::find(supported.begin(), supported.end(), name);
  if (match == supported.end()) {
    std::string choices;
    for (const auto& choice : supported) choices += (choices.empty() ? "" : ", ") + choice;
    throw std::invalid_argument("the instruction set must be one of " + choices + " on this CPU, got " +
                                name);
  }
  selected = static_cast<Isa>(match - supported.begin());
}
