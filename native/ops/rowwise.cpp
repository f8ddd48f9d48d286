#include <algorithm>
#include <cmath>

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

Op clip_length(Buffer in, int size, float limit, Buffer out) {
  require(same_shape(in, out) && size > 0 && in.width % size == 0, "a clip does not fit its input");
  return [=](const Step& step) {
    step.each_row(step.rows(in), in.width, [&](int row) {
      for (int first = 0; first < in.width; first += size) {
        const float* run = in.row(row) + first;
        const float factor = std::min(limit / (std::sqrt(step.kernels.dot(run, run, size)) + 1e-6f), 1.f);
        step.kernels.weighted_sum(&run, &factor, 1, size, out.row(row) + first);
      }
    });
  };
}

Op clamp(Buffer in, float least, float most, Buffer out) {
  require(same_shape(in, out), "a clamp does not fit its input");
  return [=](const Step& step) {
    step.each_row(step.rows(in), in.width, [&](int row) {
      std::transform(in.row(row), in.row(row + 1), out.row(row),
                     [=](float value) { return std::min(std::max(value, least), most); });
    });
  };
}

Op scale(Buffer in, Vector factors, Buffer out) {
  require(same_shape(in, out) && factors.size() == size_t(in.width), "each column needs one factor");
  return [=](const Step& step) {
    step.each_row(step.rows(in), in.width, [&](int row) {
      step.kernels.gate({Activation::kIdentity, 0, 0}, factors.data(), in.row(row), in.width, out.row(row));
    });
  };
}

Op activate(Buffer in, Gating activation, Buffer out) {
  require(same_shape(in, out) && activation.linear(), "an activation does not fit its input");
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
      step.kernels.gate(gating, own, ups.row(row), out.width, out.row(row));
    });
  };
}

Op dot(Buffer a, Buffer b, Buffer out) {
  require(same_shape(a, b) && same_rows(a, out) && a.width % out.width == 0, "products do not fit their inputs");
  const int size = a.width / out.width;
  return [=](const Step& step) {
    step.each_row(step.rows(a), a.width, [&](int row) {
      for (int i = 0; i < out.width; i++)
        out.row(row)[i] = step.kernels.dot(a.row(row) + i * size, b.row(row) + i * size, size);
    });
  };
}

Op sum_parts(Buffer in, Buffer out) {
  require(same_rows(in, out) && in.width % out.width == 0 && in.data != out.data, "a sum does not fit its parts");
  return [=](const Step& step) {
    step.each_row(step.rows(in), in.width, [&](int row) {
      float* __restrict sum = out.row(row);
      std::copy_n(in.row(row), out.width, sum);
      for (const float* part = in.row(row) + out.width; part < in.row(row + 1); part += out.width)
        for (int i = 0, width = out.width; i < width; i++) sum[i] += part[i];
    });
  };
}

Op softmax_mix(std::vector<Buffer> ins, Vector query, Buffer out) {
  constexpr int kMostInputs = 64;
  const int count = int(ins.size());
  require(count > 0 && count <= kMostInputs && query.size() == size_t(out.width),
          "a mix takes 1 to 64 inputs and a query");
  for (const Buffer& in : ins) require(same_shape(in, out), "only equal shapes can be mixed");
  return [=](const Step& step) {
    step.each_row(step.rows(out), 2 * count * out.width, [&](int row) {
      const float* rows[kMostInputs];
      float weights[kMostInputs];
      for (int i = 0; i < count; i++)
        rows[i] = ins[i].row(row), weights[i] = step.kernels.dot(rows[i], query.data(), out.width);
      const float sum = step.kernels.exp(weights, count, step.kernels.max(weights, count), 1, weights);
      for (int i = 0; i < count; i++) weights[i] /= sum;
      step.kernels.weighted_sum(rows, weights, count, out.width, out.row(row));
    });
  };
}

Op arrange(std::vector<Buffer> ins, std::vector<int32_t> order, Buffer out) {
  // Neighbouring columns are copied together, and a column that repeats is filled in.
  struct Run {
    const float* from;
    int stride, to, count;
    bool repeats;
  };
  require(order.size() == size_t(out.width), "an order does not fit its output");
  for (const Buffer& in : ins) require(same_rows(in, out) && in.data != out.data, "only equal rows can be arranged");
  std::vector<Run> runs;
  for (int to = 0; to < out.width; to += runs.back().count) {
    auto in = ins.begin();
    int column = order[to];
    for (; in != ins.end() && column >= in->width; in++) column -= in->width;
    require(column >= 0 && in != ins.end(), "an order names a column that is not there");
    const int step = to + 1 < out.width && order[to + 1] == order[to] ? 0 : 1;
    int count = 1;
    while (to + count < out.width && order[to + count] == order[to] + step * count && column + step * count < in->width)
      count++;
    runs.push_back({in->data + column, in->width, to, count, step == 0});
  }
  return [=](const Step& step) {
    step.each_row(step.rows(out), out.width, [&](int row) {
      for (const Run& run : runs) {
        const float* from = run.from + size_t(row) * run.stride;
        if (run.repeats)
          std::fill_n(out.row(row) + run.to, run.count, *from);
        else
          std::copy_n(from, run.count, out.row(row) + run.to);
      }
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
