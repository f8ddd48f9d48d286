// Values that share a scale, and the weighted squared error of ways to round them.
#pragma once

#include "weights/quantize/lanes.h"

namespace stoker {
namespace {

template <int Low, int High>
struct Integers {
  static Floats round(Floats a) { return nearest(clamp(a, Low, High)); }
};

// Weighted sums over a group's values x and their codes q: all that least squares needs.
struct Sums {
  Floats q{}, qq{}, qx{};

  Floats best_scale() const { return divide(qx, qq); }
  // Errors leave out the sum of x², which no choice changes.
  Floats error(Floats scale) const { return scale * (scale * qq - 2 * qx); }
};

template <int Size, class Grid>
struct Group {
  const Floats *values, *weights;

  // With no offset, `q` is left out.
  template <class... Offset>
  Sums sums(Floats inverse, Offset... offset) const {
    Sums sums;
#pragma GCC unroll 4
    for (int i = 0; i < Size; i++) {
      const Floats code = Grid::round(((values[i] * inverse) + ... + offset)), weighted = weights[i] * code;
      if constexpr (sizeof...(offset) > 0) sums.q += weighted;
      sums.qq += weighted * code, sums.qx += weighted * values[i];
    }
    return sums;
  }

  void codes(Floats inverse, Floats offset, int zero, Ints* out) const {
    for (int i = 0; i < Size; i++) out[i] = to_ints(Grid::round(values[i] * inverse + offset)) + zero;
  }

  struct Range {
    Floats low{}, high{};

    Floats extreme() const { return -low > high ? low : high; }
  };

  // It always includes zero.
  Range range() const {
    Range range;
    for (int i = 0; i < Size; i++) range = {min(range.low, values[i]), max(range.high, values[i])};
    return range;
  }
};

// The candidate with the least error so far, as `Fields` numbers.
template <int Fields>
struct Best {
  Floats error = all(__builtin_inff()), fields[Fields] = {};

  void offer(Floats candidate_error, const Floats (&candidate)[Fields]) {
    const Ints better = candidate_error < error;
    error = better ? candidate_error : error;
    for (int i = 0; i < Fields; i++) fields[i] = better ? candidate[i] : fields[i];
  }
};

}  // namespace
}  // namespace stoker
