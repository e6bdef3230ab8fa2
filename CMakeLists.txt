# The CPU kernels: one source, built into one Python module per instruction set. Separate modules
# keep the linker from sharing an AVX-512 copy of an inline function with the portable build.
cmake_minimum_required(VERSION 3.18)
project(minivllm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)

function(add_kernels isa)
  set(target _cpu_${isa})
  nanobind_add_module(${target} NOMINSIZE NB_DOMAIN ${target} csrc/cpu/module.cpp)
  target_compile_definitions(${target} PRIVATE MODULE_NAME=${target})
  # The compiler may not fuse a multiply and an add: it could do so for one tile shape and not for
  # another, and a row's bits would then depend on its batch.
  target_compile_options(${target} PRIVATE -O2 -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} LIBRARY DESTINATION minivllm/kernels)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  check_cxx_compiler_flag(-mavx512bf16 HAS_AVX512_BF16)
  if(HAS_AVX512_BF16)
    add_kernels(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vnni)
  endif()
endif()
