#include <cmath>

#include "bindings/bindings.h"
#include "step.h"
#include "weights/matrix.h"
#include "weights/quantize.h"

namespace stoker {
namespace {

using Grid = Array<const uint8_t, 1>;

void check_grid(const Matrix& matrix, Grid grid) {
  require(grid.size() == size_t(kLayouts[matrix.layout].grid_bytes()), "the grid does not fit the format");
}

void pack(const Matrix& matrix, Array<uint8_t, 1> memory, int first_row, Array<const uint8_t, 2> stored, Grid grid) {
  check_grid(matrix, grid);
  require(memory.size() >= matrix.bytes(), "the memory is too small for the matrix");
  require(stored.shape(1) == matrix.stored_row_bytes() && stored.shape(0) <= size_t(matrix.rows),
          "the rows do not fit the matrix");
  nb::gil_scoped_release released;
  matrix.pack(memory.data(), first_row, stored.data(), int(stored.shape(0)), grid.data());
}

nb::dict describe(const Layout& layout) {
  constexpr const char* kElements[] = {"integer", "f32", "f16", "bf16", "f8"};
  constexpr const char* kScales[] = {"none",    "half",    "half_offset", "half_zero", "signed",
                                     "nibbles", "six_bit", "e8m0",        "e4m3",      "odd"};
  constexpr const char* kCodebooks[] = {"none", "fp4", "non_linear", "grid"};
  nb::dict fields;
  fields["element"] = kElements[int(layout.element)], fields["scales"] = kScales[int(layout.scales)];
  fields["codebook"] = kCodebooks[int(layout.codebook)], fields["offsets"] = layout.offsets;
  fields["bits"] = layout.bits, fields["bias"] = layout.bias, fields["block"] = layout.block;
  fields["group"] = layout.group, fields["halves"] = layout.halves, fields["bytes"] = layout.bytes;
  fields["entry"] = layout.entry, fields["high_bits"] = layout.high_bits;
  fields["magnitudes"] = layout.magnitudes, fields["divisor"] = layout.divisor;
  fields["plain_strips"] = layout.plain_strips, fields["trits"] = layout.trits;
  return fields;
}

void decode(const std::string& format, Grid grid, Array<const uint8_t, 2> stored, Array<float, 2> out) {
  const int rows = int(out.shape(0)), columns = int(out.shape(1));
  const Matrix panel(format, kPanelRows, columns, false, false);
  require(stored.shape(0) == out.shape(0) && stored.shape(1) == panel.stored_row_bytes(),
          "the rows do not fit the output");
  check_grid(panel, grid);
  nb::gil_scoped_release released;
  const auto decode_row = supported_kernels()[0]->decode_row[panel.layout];
  std::vector<uint8_t> memory(panel.bytes());
  for (int row = 0; row < rows; row++) {
    if (row % kPanelRows == 0)
      panel.pack(memory.data(), 0, stored.data() + row * stored.shape(1), std::min(kPanelRows, rows - row),
                 grid.data());
    decode_row(memory.data(), grid.data(), columns, row % kPanelRows, out.data() + size_t(row) * columns);
  }
}

void quantize(const std::string& format, Array<const float, 2> values, std::optional<Array<const float, 1>> importance,
              Array<uint8_t, 2> out) {
  const Quantizer& quantizer = find_quantizer(format);
  const size_t columns = values.shape(1), blocks = columns / quantizer.block_size;
  require(columns % quantizer.block_size == 0 && out.shape(0) == values.shape(0) &&
              out.shape(1) == blocks * quantizer.block_bytes && (!importance || importance->size() == columns),
          "the values, their importance and the output must be the same whole blocks");
  nb::gil_scoped_release released;
  int in_range = 1;
  for (const float value : std::span(values.data(), values.size())) in_range &= std::abs(value) <= 65504;
  require(in_range, "a weight is not finite, or is too large for a 16-bit scale");
  quantizer.round(values.data(), importance ? importance->data() : nullptr, blocks, values.shape(0) * blocks,
                  out.data());
}

}  // namespace

void bind_weights(nb::module_& module) {
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::string, int, int, bool, bool>(), "format"_a, "rows"_a, "columns"_a, "scaled"_a, "biased"_a)
      .def_prop_ro("nbytes", &Matrix::bytes)
      .def_prop_ro("grid_at", &Matrix::grid_at)
      .def_prop_ro("scales_at", &Matrix::scales_at)
      .def_prop_ro("biases_at", &Matrix::biases_at)
      .def_prop_ro("layout", [](const Matrix& matrix) { return describe(kLayouts[matrix.layout]); })
      .def("pack", pack, "memory"_a.noconvert(), "first_row"_a, "stored"_a, "grid"_a);
  module.def("decode", decode, "format"_a, "grid"_a, "stored"_a, "out"_a.noconvert());
  module.def("quantize", quantize, "format"_a, "values"_a, "importance"_a.none(), "out"_a.noconvert());
}

}  // namespace stoker
