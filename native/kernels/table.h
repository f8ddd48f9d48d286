// Gathers one instruction set's kernels.
#pragma once

#include "kernels/attention.h"
#include "kernels/integer_tile.h"
#include "kernels/limits.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"

namespace stoker {
namespace {

template <int Id = 0>
constexpr void add_layouts(Kernels& table) {
  constexpr Layout L = kLayouts[Id];
  if constexpr (L.integer())
    table.multiply[Id] = multiply_integers<L>, table.decode_row[Id] = decode_integer_row<L>;
  else
    table.multiply[Id] = multiply_floats<L>, table.decode_row[Id] = decode_float_row<L>;
  if constexpr (Id + 1 < kLayoutCount) add_layouts<Id + 1>(table);
}

constexpr Kernels make_table(const char* name) {
  Kernels table = {.name = name,
                   .multiply = {},
                   .decode_row = {},
                   .quantize = quantize,
                   .rms_norm = rms_norm,
                   .layer_norm = layer_norm,
                   .activate = activate,
                   .gate = gate,
                   .dot = row_dot,
                   .weighted_sum = weighted_sum,
                   .store_kv = {store_kv<Element::kF16>, store_kv<Element::kF32>, store_kv<Element::kInteger>},
                   .attend = {attend<Element::kF16>, attend<Element::kF32>, attend<Element::kInteger>},
                   .fold = fold,
                   .convolve = convolve,
                   .delta_rule = delta_rule,
                   .selective_scan = selective_scan,
                   .max = row_max,
                   .exp = row_exp,
                   .float_peak = float_peak,
                   .integer_peak = integer_peak,
                   .stream = stream};
  add_layouts(table);
  return table;
}

}  // namespace
}  // namespace stoker
