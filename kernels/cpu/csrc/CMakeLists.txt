cmake_minimum_required(VERSION 3.20)
project(shoal_cpu LANGUAGES CXX)
find_package(Threads REQUIRED)

# One library for each instruction set, from one source. Separate libraries keep the linker from
# giving a narrow instruction set an inline function that was compiled for a wide one.
function(add_path name)
  add_library(${name} MODULE library.cpp)
  set_target_properties(${name} PROPERTIES PREFIX "_" SUFFIX ".so" CXX_STANDARD 20
    CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  # Contraction is off so that rounding is what the source says, in every instance of a template.
  target_compile_options(${name} PRIVATE -O3 -Wall -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION shoal/kernels/cpu)
endfunction()

add_path(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_path(avx2 -mfma -mavx2 -mtune=haswell)
  add_path(avx512 ${AVX512} -mtune=icelake-server)
  add_path(avx512_bf16 ${AVX512} -mavx512bf16 -mtune=icelake-server)
endif()
