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
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sources isa/avx2.cpp)
  set_source_files_properties(isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  list(APPEND sources isa/avx2_quantize.cpp)
  set_source_files_properties(isa/avx2_quantize.cpp PROPERTIES COMPILE_OPTIONS "-mavx2")
endif()

nanobind_add_module(_native NOMINSIZE ${sources})
target_include_directories(_native PRIVATE .)
# Contraction would let the compiler round one tile differently from another.
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno)
target_link_libraries(_native PRIVATE Threads::Threads)

install(TARGETS _native LIBRARY DESTINATION stoker)
