#include <algorithm>

#include "ops/ops.h"

namespace stoker::ops {

Op rms_norm(Buffer in, Vector weight, float epsilon, Buffer out) {
  require(same_shape(in, out) && !weight.empty() && in.width % weight.size() == 0, "a norm does not fit its input");
  return [=](const Step& step) {
    step.each_row(step.rows(in), in.width, [&](int row) {
      for (int first = 0; first < in.width; first += int(weight.size()))
        step.kernels.rms_norm(in.row(row) + first, weight.data(), int(weight.size()), epsilon, out.row(row) + first);
    });
  };
}

Op layer_norm(Buffer in, Vector weight, Vector bias, float epsilon, Buffer out) {
  require(same_shape(in, out) && weight.size() == size_t(in.width) && bias.size() == weight.size(),
          "a norm does not fit its input");
  return [=](const Step& step) {
    step.each_row(step.rows(in), in.width, [&](int row) {
      step.kernels.layer_norm(in.row(row), weight.data(), bias.data(), in.width, epsilon, out.row(row));
    });
  };
}

Op activate(Buffer in, Activation activation, Buffer out) {
  require(same_shape(in, out) && activation != Activation::kClampedSwiglu, "an activation does not fit its input");
  return [=](const Step& step) {
    step.each_row(step.rows(in), 2 * in.width,
                  [&](int row) { step.kernels.activate(activation, in.row(row), in.width, out.row(row)); });
  };
}

Op add(Buffer a, Buffer b, float b_scale, Buffer out) {
  require(same_shape(a, b) && same_shape(a, out), "only equal shapes can be added");
  return [=](const Step& step) {
    step.each_row(step.rows(a), a.width, [&](int row) {
      const float *first = a.row(row), *second = b.row(row), scale = b_scale;
      float* sum = out.row(row);
      for (int i = 0; i < a.width; i++) sum[i] = first[i] + second[i] * scale;
    });
  };
}

Op gate(Buffer gates, Buffer ups, Gating gating, Buffer out) {
  require(same_shape(ups, out) && same_rows(gates, ups) && (gates.width == ups.width || gates.width == 1) &&
              ups.data != out.data,
          "gates do not fit what they gate");
  return [=](const Step& step) {
    step.each_row(step.rows(out), 2 * out.width, [&](int row) {
      const float* own = gates.row(row);
      if (gates.width == 1) std::fill_n(out.row(row), out.width, *own), own = out.row(row);
      step.kernels.gate(gating.activation, gating.limit, own, ups.row(row), out.width, out.row(row));
    });
  };
}

Op select_wanted(Buffer in, Buffer out) {
  require(in.width == out.width && !in.wanted && out.wanted, "wanted rows come from all rows");
  return [=](const Step& step) {
    step.each_row(step.rows(out), in.width,
                  [&](int row) { std::copy_n(in.row(step.batch.wanted[row]), in.width, out.row(row)); });
  };
}

Op gather_columns(Buffer in, std::vector<int32_t> order, Buffer out) {
  require(same_rows(in, out) && order.size() == size_t(out.width), "an order does not fit its output");
  for (int column : order) require(column >= 0 && column < in.width, "an order names a column that is not there");
  return [=](const Step& step) {
    step.each_row(step.rows(in), 4 * out.width, [&](int row) {
      for (int i = 0; i < out.width; i++) out.row(row)[i] = in.row(row)[order[i]];
    });
  };
}

}  // namespace stoker::ops
