// Q4_K and Q5_K: in each of eight groups, value = scale * code - depth, and both are six-bit multiples of a unit.
#pragma once

#include "weights/quantize/group.h"

namespace stoker {
namespace {

struct Line {
  Floats scale, depth;

  Floats inverse() const { return divide(all(1), scale); }
};

// The normal equations for x = scale * a - depth * b, as weighted sums of products.
struct LineFit {
  Floats aa{}, ab{}, bb{}, ax{}, bx{};

  Floats error(Line line) const {
    return line.scale * (line.scale * aa - 2 * (ax + line.depth * ab)) + line.depth * (line.depth * bb + 2 * bx);
  }
  Floats depth_for(Floats scale) const { return max(divide(scale * ab - bx, bb), Floats{}); }

  // Neither is negative. Where the equations do not determine the scale, it stays as in `start`.
  Line solve(Line start) const {
    const Floats determinant = aa * bb - ab * ab;
    Floats scale = determinant > 1e-5f * aa * bb ? divide(ax * bb - ab * bx, determinant) : start.scale;
    const Floats depth = depth_for(scale);
    scale = depth > 0 ? scale : divide(ax, aa);
    return {max(scale, Floats{}), depth};
  }
};

template <int Top>
struct AffineGroup : Group<32, Integers<0, Top>> {
  Floats total_weight{}, total_value{};

  void prepare(const Floats* values, const Floats* weights) {
    this->values = values, this->weights = weights;
    for (int i = 0; i < 32; i++) total_weight += weights[i], total_value += weights[i] * values[i];
  }

  // For the codes that `line` gives.
  LineFit fit(Line line) const {
    const Floats inverse = line.inverse();
    const Sums sums = this->sums(inverse, line.depth * inverse);
    return {sums.qq, sums.q, total_weight, sums.qx, total_value};
  }

  // Each trial lets the two ends of the range fall short of, or past, the end codes.
  Line search() const {
    const auto range = this->range();
    Best<2> best;
    for (const float below : {-0.45f, -0.15f, 0.15f, 0.5f})
      for (const float above : {-0.45f, -0.15f, 0.15f, 0.5f}) {
        const Floats scale = (range.high - range.low) / (Top + below + above);
        const Line trial = {scale, -range.low - below * scale};
        const LineFit equations = fit(trial);
        const Line line = equations.solve(trial);
        best.offer(equations.error(line), {line.scale, line.depth});
      }
    return {best.fields[0], best.fields[1]};
  }

  // The multiples of `unit` around `ideal` with the least error. Each scale gets the depths that recentre it.
  Line multiples(Line ideal, Line unit) const {
    using Multiple = Integers<0, 63>;
    const LineFit around = fit(ideal);
    Best<2> best;
    for (const float scale_side : {-0.5f, 0.5f}) {
      const Floats scale = Multiple::round(divide(ideal.scale, unit.scale) + scale_side);
      const Floats centred = divide(around.depth_for(scale * unit.scale), unit.depth);
      for (const float depth_side : {-0.5f, 0.5f}) {
        const Floats depth = Multiple::round(centred + depth_side);
        const Line line = {scale * unit.scale, depth * unit.depth};
        best.offer(fit(line).error(line), {scale, depth});
      }
    }
    return {best.fields[0], best.fields[1]};
  }
};

template <int Bits>
void put_k(Line unit, const Line* steps, const Ints* codes, const Output& out) {
  out.put<4>(0, half_bits(unit.scale) | half_bits(unit.depth) << 16);
  const auto scale = [&](int g) { return to_ints(steps[g].scale); };
  const auto depth = [&](int g) { return to_ints(steps[g].depth); };
  out.put_bytes(4, 4, [&](int g) { return scale(g) | scale(g + 4) >> 4 << 6; });
  out.put_bytes(8, 4, [&](int g) { return depth(g) | depth(g + 4) >> 4 << 6; });
  out.put_bytes(12, 4, [&](int g) { return (scale(g + 4) & 15) | depth(g + 4) << 4; });
  if constexpr (Bits == 5)
    out.put_bytes(16, 32, [&](int j) {
      Ints fifth_bits{};
      for (int g = 0; g < 8; g++) fifth_bits |= codes[32 * g + j] >> 4 << g;
      return fifth_bits;
    });
  for (int pair = 0; pair < 4; pair++) out.put_nibbles((Bits == 5 ? 48 : 16) + 32 * pair, 32, codes + 64 * pair);
}

template <int Bits>
void q_k(const Floats* values, const Floats* weights, const Output& out) {
  AffineGroup<(1 << Bits) - 1> groups[8];
  Line ideal[8], steps[8], unit{};
  for (int g = 0; g < 8; g++) {
    groups[g].prepare(values + 32 * g, weights + 32 * g);
    ideal[g] = groups[g].search();
    unit = {max(unit.scale, ideal[g].scale), max(unit.depth, ideal[g].depth)};
  }
  unit = {round_half(unit.scale / 63), round_half(unit.depth / 63)};

  // With the multiples settled, the two units are fitted to the whole block.
  LineFit whole;
  for (int g = 0; g < 8; g++) {
    const auto [a, b] = steps[g] = groups[g].multiples(ideal[g], unit);
    const LineFit part = groups[g].fit({a * unit.scale, b * unit.depth});
    whole.aa += a * a * part.aa, whole.ab += a * b * part.ab, whole.bb += b * b * part.bb;
    whole.ax += a * part.ax, whole.bx += b * part.bx;
  }
  const Floats scale = round_half(whole.solve(unit).scale);
  const Line fitted = {scale, round_half(whole.depth_for(scale))};
  const Ints better = whole.error(fitted) < whole.error(unit);
  unit = {better ? fitted.scale : unit.scale, better ? fitted.depth : unit.depth};

  Ints codes[256];
  for (int g = 0; g < 8; g++) {
    const Line line = {steps[g].scale * unit.scale, steps[g].depth * unit.depth};
    groups[g].codes(line.inverse(), line.depth * line.inverse(), 0, codes + 32 * g);
  }
  put_k<Bits>(unit, steps, codes, out);
}

}  // namespace
}  // namespace stoker
