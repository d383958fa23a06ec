cmake_minimum_required(VERSION 3.25)
project(divide_fast LANGUAGES CXX)

option(DIVIDE_FAST_EMULATE_AVX512 "For tests: compile the AVX-512 kernels for an AVX2 CPU" OFF)

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "The kernels use vector extensions that cl.exe lacks. Build with clang-cl: see docs/install.md.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)

# Compiled once for each instruction set, each time inside a namespace of that name.
set(KERNEL_SOURCES csrc/layers/layers.cpp csrc/loss/loss.cpp csrc/loss/contrastive.cpp csrc/knn/knn.cpp
                   csrc/rows/rows.cpp)
set(RUNTIME_SOURCES csrc/common/isa.cpp csrc/common/parallel.cpp csrc/common/workspace.cpp)

pybind11_add_module(_C NO_EXTRAS csrc/module.cpp ${RUNTIME_SOURCES} csrc/layers/layers_bindings.cpp
                    csrc/loss/loss_bindings.cpp csrc/knn/knn_bindings.cpp csrc/rows/rows_bindings.cpp)

function(add_instruction_set name)
  set(options -O3 -Wall -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=fast ${ARGN})
  if(MSVC) # clang-cl takes GCC's options with this prefix
    list(TRANSFORM options PREPEND /clang:)
  endif()
  add_library(${name} OBJECT ${KERNEL_SOURCES})
  target_compile_definitions(${name} PRIVATE ISA=${name})
  target_compile_options(${name} PRIVATE ${options})
  target_link_libraries(_C PRIVATE ${name})
  set(INSTRUCTION_SETS ${INSTRUCTION_SETS} ${name} PARENT_SCOPE)
endfunction()

# The same condition as in csrc/common/isa.h. CMAKE_SYSTEM_PROCESSOR can name the host's processor instead.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86_64)

add_instruction_set(baseline)
if(TARGETS_X86_64)
  set(AVX2 -mavx2 -mfma)
  set(AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  set(BF16 -mavx512bf16 -mavx512vnni)
  if(DIVIDE_FAST_EMULATE_AVX512)
    set(AVX512 ${AVX2} -O1 -Wno-psabi -include${CMAKE_SOURCE_DIR}/tests/cpu/avx512_emulation.h)
    set(BF16 -DDIVIDE_FAST_EMULATE_BF16)
    set_source_files_properties(csrc/common/isa.cpp PROPERTIES COMPILE_DEFINITIONS DIVIDE_FAST_EMULATE_AVX512)
  endif()
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_bf16 ${AVX512} ${BF16})
endif()

# Built only on request: see docs/install.md.
if(EXISTS ${CMAKE_SOURCE_DIR}/tests/cpu/cross_check.cpp)
  add_executable(cross_check EXCLUDE_FROM_ALL tests/cpu/cross_check.cpp ${RUNTIME_SOURCES})
  target_link_libraries(cross_check PRIVATE ${INSTRUCTION_SETS})
endif()
