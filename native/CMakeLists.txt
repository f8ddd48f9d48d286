cmake_minimum_required(VERSION 3.20)
project(stoker LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp bindings/*.cpp ops/*.cpp weights/*.cpp)

# An instruction set's kernels take most of a minute to compile, so the variable STOKER_KERNELS says which are wanted:
# "all", "runnable" on this machine (the default), or only the "fastest" of those.
set(wanted "$ENV{STOKER_KERNELS}")
if(NOT wanted MATCHES "^(all|runnable|fastest|)$")
  message(FATAL_ERROR "STOKER_KERNELS is ${wanted}, and must be all, runnable or fastest")
endif()

# Only these files may use more than the baseline instruction set. Ninja starts on them first.
macro(add_isa name)
  list(PREPEND sources isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endmacro()

# Each comes with the macro by which the compiler says that this processor runs it.
macro(offer_isa name sign)
  if(wanted STREQUAL "all" OR (here MATCHES "${sign} " AND NOT satisfied))
    add_isa(${name} ${ARGN})
    string(COMPARE EQUAL "${wanted}" "fastest" satisfied)
  endif()
endmacro()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -x c++ /dev/null OUTPUT_VARIABLE here)
  add_isa(avx2_quantize -mavx2)
  offer_isa(avx512_vnni __AVX512VNNI__ -mavx512bw -mavx512vl -mavx512vnni -mfma -mf16c)
  offer_isa(avx_vnni __AVXVNNI__ -mavx2 -mfma -mf16c -mavxvnni)
  offer_isa(avx2 __AVX2__ -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon -march=armv8.2-a+dotprod)
  add_isa(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
if(NOT satisfied)
  add_isa(portable)
endif()

# Ninja would run a job more than there are cores, and take time from the longest.
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
set(CMAKE_JOB_POOLS cores=${cores})
set(CMAKE_JOB_POOL_COMPILE cores)

nanobind_add_module(_native NOMINSIZE ${sources})
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(_native PRIVATE .)
# Contraction would let the compiler round one tile differently from another.
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno)
target_link_libraries(_native PRIVATE Threads::Threads)

install(TARGETS _native LIBRARY DESTINATION stoker)
