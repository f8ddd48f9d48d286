#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace stoker::ops {
namespace {

const int32_t* positions_of(const Step& step) {
  int32_t* positions = step.scratch.take<int32_t>(step.batch.tokens.size());
  for (const Chunk& chunk : step.batch.chunks)
    for (int i = 0; i < chunk.count; i++) positions[chunk.row + i] = chunk.position + i;
  return positions;
}

// Pair i is in[Stride * i] and the value `apart` further on.
template <int Stride>
void rotate(const float* __restrict in, const float* __restrict angles, int pairs, int apart, float* __restrict firsts,
            float* __restrict seconds) {
  for (int i = 0; i < pairs; i++) {
    const float first = in[Stride * i], second = in[Stride * i + apart], cosine = angles[i], sine = angles[pairs + i];
    firsts[Stride * i] = first * cosine - second * sine;
    seconds[Stride * i] = second * cosine + first * sine;
  }
}

}  // namespace

Op rope_angles(Vector frequencies, std::vector<int32_t> axes, float scale, Buffer out) {
  const int pairs = int(frequencies.size());
  require(out.width == 2 * pairs && axes.size() == frequencies.size() && !out.wanted, "angles do not fit their output");
  for (int axis : axes) require(axis >= 0 && axis < 3, "there are three axes");
  return [=](const Step& step) {
    const int rows = step.rows(out);
    const int32_t *plain = positions_of(step), *spatial = step.batch.rope_positions;
    step.each_row(rows, 32 * pairs, [&](int row) {
      for (int i = 0; i < pairs; i++) {
        const float angle = float(spatial ? spatial[axes[i] * rows + row] : plain[row]) * frequencies[i];
        out.row(row)[i] = std::cos(angle) * scale, out.row(row)[pairs + i] = std::sin(angle) * scale;
      }
    });
  };
}

Op rope(Buffer in, Buffer angles, int head_size, bool interleaved, Buffer out) {
  require(same_shape(in, out) && same_rows(in, angles) && in.data != out.data && angles.width <= head_size &&
              angles.width % 2 == 0 && in.width % head_size == 0,
          "rope does not fit its input");
  return [=](const Step& step) {
    const int pairs = angles.width / 2;
    step.each_row(step.rows(in), in.width, [&](int row) {
      for (int first = 0; first < in.width; first += head_size) {
        const float* head = in.row(row) + first;
        float* rotated = out.row(row) + first;
        if (interleaved)
          rotate<2>(head, angles.row(row), pairs, 1, rotated, rotated + 1);
        else
          rotate<1>(head, angles.row(row), pairs, pairs, rotated, rotated + pairs);
        std::copy(head + angles.width, head + head_size, rotated + angles.width);
      }
    });
  };
}

Op add_positions(Buffer in, Slots table, int axis, Buffer out) {
  require(same_shape(in, out) && !in.wanted && table.count > 0 && table.fit(sizeof(float) * in.width),
          "a table of positions does not fit its input");
  require(axis >= 0 && axis < 3, "there are three axes");
  return [=](const Step& step) {
    const int rows = step.rows(in);
    const int32_t* spatial = step.batch.rope_positions;
    const int32_t* positions = spatial ? spatial + size_t(axis) * rows : positions_of(step);
    step.each_row(rows, in.width, [&](int row) {
      const int index = int(std::clamp<int64_t>(positions[row], 0, table.count - 1));
      const float *own = in.row(row), *learnt = reinterpret_cast<const float*>(table.at(index));
      float* sum = out.row(row);
      for (int i = 0; i < in.width; i++) sum[i] = own[i] + learnt[i];
    });
  };
}

Op scale_by_position(Buffer in, float strength, int period, int shift, bool smooth, Buffer out) {
  require(same_shape(in, out) && !in.wanted && period > 0 && shift >= 0 && shift <= 1, "a position scale does not fit");
  return [=](const Step& step) {
    const int32_t* positions = positions_of(step);
    step.each_row(step.rows(in), in.width, [&](int row) {
      const int position = positions[row] + shift;
      const float periods = smooth ? std::max(float(position) / float(period), 1.f) - 1 : float(position / period);
      const float scale = 1 + strength * std::log1p(periods);
      for (int i = 0; i < in.width; i++) out.row(row)[i] = in.row(row)[i] * scale;
    });
  };
}

}  // namespace stoker::ops
