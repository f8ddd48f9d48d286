cmake_minimum_required(VERSION 3.20)
project(stoker LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp bindings/*.cpp ops/*.cpp weights/*.cpp)
list(APPEND sources isa/portable.cpp)

# Only these files may use more than the baseline instruction set, so that one build runs anywhere.
macro(add_isa name)
  list(PREPEND sources isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endmacro()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2_quantize -mavx2)
  add_isa(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx_vnni -mavx2 -mfma -mf16c -mavxvnni)
  add_isa(avx512_vnni -mavx512bw -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon -march=armv8.2-a+dotprod)
endif()

nanobind_add_module(_native NOMINSIZE ${sources})
target_include_directories(_native PRIVATE .)
# Contraction would let the compiler round one tile differently from another.
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno)
target_link_libraries(_native PRIVATE Threads::Threads)

install(TARGETS _native LIBRARY DESTINATION stoker)
