// What calibration measures: the squares of a matrix's inputs.
#include "ops/ops.h"

namespace stoker::ops {

double* add_squares(const float* row, int width, double* tally) {
  tally[0] += 1;
  for (int i = 0; i < width; i++) tally[1 + i] += double(row[i]) * row[i];
  return tally + 1 + width;
}

Op tally(Buffer in, Slots sums) {
  require(sums.has(0) && sums.fit(sizeof(double) * (1 + in.width)), "a tally does not fit its input");
  return [=](const Step& step) {
    for (int row = 0; row < step.rows(in); row++)
      add_squares(in.row(row), in.width, reinterpret_cast<double*>(sums.at(0)));
  };
}

}  // namespace stoker::ops
