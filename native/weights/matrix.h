// A packed matrix's shape. The caller owns its memory: panels, then any grid, row scales and row biases.
#pragma once

#include <string>

#include "weights/layout.h"

namespace stoker {

struct Matrix {
  Matrix(const std::string& format, int rows, int columns, bool scaled, bool biased);

  int format;
  LayoutId layout;
  int rows, columns;
  bool scaled, biased;

  int panels() const { return (rows + kPanelRows - 1) / kPanelRows; }
  size_t panel_bytes() const { return kLayouts[layout].panel_bytes(columns); }
  size_t grid_at() const { return panels() * panel_bytes(); }
  size_t scales_at() const { return (grid_at() + kLayouts[layout].grid_bytes() + 63) / 64 * 64; }
  size_t biases_at() const { return scales_at() + scaled * panels() * kPanelRows * sizeof(float); }
  size_t bytes() const { return biases_at() + biased * panels() * kPanelRows * sizeof(float); }
  size_t stored_row_bytes() const;

  // Packs `count` stored rows, from a row that starts a panel. `memory` must begin zeroed.
  void pack(uint8_t* memory, int first_row, const uint8_t* stored, int count, const uint8_t* grid) const;
};

// A matrix and where it lies.
struct Weights {
  const Matrix* matrix = nullptr;
  const uint8_t* memory = nullptr;

  const uint8_t* panel(int index) const { return memory + index * matrix->panel_bytes(); }
  const uint8_t* grid() const { return memory + matrix->grid_at(); }
  const float* scales() const { return matrix->scaled ? floats(matrix->scales_at()) : nullptr; }
  const float* biases() const { return matrix->biased ? floats(matrix->biases_at()) : nullptr; }

 private:
  const float* floats(size_t at) const { return reinterpret_cast<const float*>(memory + at); }
};

}  // namespace stoker
