// The headers in this folder are compiled once for each instruction set, after its file in isa/ has defined the
// register types. All of it has internal linkage, or the linker could hand one set's code to another.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace stoker {
namespace {

constexpr float kInfinity = __builtin_huge_valf();

template <class T>
INLINE T read(const void* in) {
  T value;
  std::memcpy(&value, in, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* out, T value) {
  std::memcpy(out, &value, sizeof value);
}

// The same pointer, though the compiler cannot tell, and so must do the work again.
template <class T>
INLINE const T* anew(const T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <class T>
INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls body(Constant<0>) to body(Constant<N - 1>).
template <int N, class Body>
INLINE void repeat(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      INLINED { (body(Constant<I>{}), ...); }(std::make_integer_sequence<int, N>{});
}

// Covers `count` items with calls of body(Constant<size>, first), in tiles of at most Most.
template <int Most, class Body>
INLINE void in_tiles(int count, Body body) {
  for (int first = 0; first < count; first += Most)
    repeat<Most>([&](auto less) INLINED {
      if (lesser(count - first, Most) == Most - less) body(Constant<Most - less>{}, first);
    });
}

}  // namespace
}  // namespace stoker
