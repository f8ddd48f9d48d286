# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Reading weights out of packed panels, in any layout. `native/weights/layout.h` describes the bytes.

Every address is reckoned in lines of 16 bytes. A tile is [word, column of the word, row]: with the rows last, a thread
fetches the words of four rows in one load, and unpacks them in its own registers.
"""

from typing import NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.matrix import MatrixLayout, Packed

# The non-linear codebook plus 128, a byte an entry.
_CODES = bytes(128 + code for code in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_LOW_CODES = tl.constexpr(int.from_bytes(_CODES[:8], "little", signed=True))
_HIGH_CODES = tl.constexpr(int.from_bytes(_CODES[8:], "little", signed=True))
_POWERS = tl.constexpr(int.from_bytes(bytes(3**step for step in range(5)), "little"))


class Matrix(NamedTuple):
    """A kernel's argument: one matrix, or the same part of every slot. A place of 0 means no scales, or no biases."""

    memory: Tensor
    slot_bytes: int
    panels_at: int
    scales_at: int
    biases_at: int
    rows: int
    columns: int

    @classmethod
    def of(cls, packed: Packed, memory: Tensor) -> Self:
        slot_bytes = memory.stride(0) if memory.ndim == 2 else 0
        places = packed.panels_at, packed.scales_at or 0, packed.biases_at or 0
        return cls(memory, slot_bytes, *places, packed.rows, packed.columns)


@triton.constexpr_function
def _low_bits(layout: MatrixLayout) -> int:
    """A grid's entries are read as a plane of four bits."""
    return 4 if layout.entry else layout.low_bits


@triton.constexpr_function
def word_columns(layout: MatrixLayout) -> int:
    return 32 // _low_bits(layout) if layout.element == "integer" else 1


@triton.jit
def _read(panels, lines, mask, TYPE: tl.constexpr):
    """Each row's element of the 16 that start `lines` into its panel."""
    start, panel_lines, lanes = panels
    EACH_LINE: tl.constexpr = 128 // TYPE.primitive_bitwidth
    rows = start.to(tl.pointer_type(TYPE)) + (panel_lines * EACH_LINE + lanes)
    return tl.load(rows + lines * EACH_LINE, mask, other=0)


@triton.jit
def _small_float(code):
    """Of 0 to 255. The conversion instruction has a quarter of the rate of these two, or less."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _e4m3(byte):
    """Its fields become a float's, and the exponent's bias is mended. Cards before sm_89 cannot convert it."""
    fields = byte.to(tl.int32) << 20 & ~0x780FFFFF
    return fields.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _scales(panels, header, group, mask, L: tl.constexpr):
    fields = header + 2 * L.halves
    offset = 0.0
    if L.scales == "e8m0":
        scale = (_read(panels, fields, mask, tl.uint8).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif L.scales == "e4m3":
        scale = _e4m3(_read(panels, fields + group, mask, tl.int8))
    else:
        scale = _read(panels, header, mask, tl.float16).to(tl.float32)
    if L.halves == 2:
        offset = _read(panels, header + 2, mask, tl.float16).to(tl.float32)
    if L.scales == "half_zero":
        offset = -scale * _small_float(_read(panels, fields, mask, tl.uint8).to(tl.int32))
    elif L.scales == "signed":
        scale *= _read(panels, fields + group, mask, tl.int8).to(tl.float32)
    elif L.scales == "nibbles":
        pair = _read(panels, fields + group, mask, tl.uint8).to(tl.int32)
        scale *= _small_float(pair & 15)
        offset *= -_small_float(pair >> 4)
    elif L.scales == "odd":
        pair = _read(panels, fields + group // 2, mask, tl.uint8).to(tl.int32)
        scale *= _small_float((pair >> group % 2 * 4 & 15) * 2 + 1) * (1 / L.divisor)
    elif L.scales == "six_bit":
        first = _read(panels, fields + group % 4, mask, tl.uint8).to(tl.int32)
        second = _read(panels, fields + group % 4 + 4, mask, tl.uint8).to(tl.int32)
        third = _read(panels, fields + group % 4 + 8, mask, tl.uint8).to(tl.int32)
        scale *= _small_float(tl.where(group < 4, first & 63, third & 15 | first >> 2 & 48))
        offset *= -_small_float(tl.where(group < 4, second & 63, third >> 4 | second >> 2 & 48))
    return scale, offset


@triton.jit
def _fp4_values(words, step, byte):
    """Over 2^14. Two codes at a time become the fields of halves."""
    top = words << 12 - 8 * (byte % 2) - 4 * step
    pair = top & ~0x7FFF7FFF | top >> 3 & 0x0E000E00
    return (pair >> byte // 2 * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _code_values(words, place, BITS: tl.constexpr, BIAS: tl.constexpr):
    """The codes that start at a bit, less a bias. Each is masked where it lies, into a float whose unit is that bit."""
    low = place % 16
    base = 150 - low << 23
    codes = words >> place - low & (1 << BITS) - 1 << low
    return (codes | base).to(tl.float32, bitcast=True) - (base | BIAS << low).to(tl.float32, bitcast=True)


@triton.jit
def _entries(panels, grid, header, strip, number, mask, L: tl.constexpr):
    """What each row's index picks, where `number` counts the indices that the block holds."""
    low = _read(panels, strip + number % (32 // L.entry) // 4 * 4, mask, tl.int32)
    index = low >> number % 4 * 8 & 255
    if L.high_bits > 0:
        bit = number * L.high_bits
        high = _read(panels, header + (2 * L.halves + L.scale_bytes) + bit // 8, mask, tl.uint8).to(tl.int32)
        index |= (high >> bit % 8 & (1 << L.high_bits) - 1) << 8
    return tl.load(grid + index, mask, other=0)


@triton.jit
def _grid_integers(panels, grid, column, mask, L: tl.constexpr):
    """`column` is the first of each eight, which make one word of codes."""
    VECTORS: tl.constexpr = 8 // L.entry
    header = column // L.block * (L.block_bytes // 16)
    past = column % L.block - 32 * L.plain_strips
    indexed, number = mask & (past >= 0), tl.maximum(past, 0) // L.entry
    strip = header + (L.header_bytes // 16 + 16 * L.plain_strips) + number // (32 // L.entry) * (4 * L.bits)
    words = _entries(panels, grid, header, strip, number, indexed, L)
    if VECTORS == 2:
        words |= _entries(panels, grid, header, strip, number + 1, indexed, L) << 4
    if L.bits > VECTORS:
        words |= _read(panels, strip + 4 * VECTORS, indexed, tl.int32) << 3 - column % 32 // 8 & ~0x77777777
    if L.plain_strips > 0:
        words |= _read(panels, header + L.header_bytes // 16 + column % L.block // 8 * 4, mask & (past < 0), tl.int32)
    place = tl.arange(0, 8)[None, :, None]
    codes = words >> place % 4 * 8 + place // 4 * 4
    magnitudes = _small_float((tl.full((), L.magnitudes, tl.int64) >> (codes & 7) * 8).to(tl.int32) & 255)
    scale, offset = _scales(panels, header, column % L.block // L.group, mask, L)
    return tl.where(codes & 8 == 0, magnitudes, -magnitudes), scale, offset


@triton.jit
def _integers(panels, column, mask, L: tl.constexpr):
    """`column` is the first of each word. What depends only on `step` and `byte` is worked out by the compiler."""
    LOW: tl.constexpr = _low_bits(L)
    HIGH: tl.constexpr = L.bits - LOW
    BIAS: tl.constexpr = 0 if L.offsets else L.bias  # with offsets, the stored codes have none
    header = column // L.block * (L.block_bytes // 16)
    strip = header + L.header_bytes // 16 + column % L.block // 32 * (4 * L.bits)
    first_step = column % 32 // 4
    step, byte = tl.arange(0, 32 // LOW)[None, :, None] // 4, tl.arange(0, 32 // LOW)[None, :, None] % 4
    vector = first_step // 4 * 3 if L.bits == 6 else first_step // (8 // LOW)
    words = _read(panels, strip + vector * 4, mask, tl.int32)
    scale, offset = _scales(panels, header, column % L.block // L.group, mask, L)
    if L.codebook == "fp4":
        values = _fp4_values(words, step, byte)
        scale *= 2.0**14
    elif L.codebook == "non_linear":
        codes = words >> 8 * byte + 4 * step
        table = tl.where(codes & 8 == 0, tl.full((), _LOW_CODES, tl.int64), tl.full((), _HIGH_CODES, tl.int64))
        values = _code_values((table >> (codes & 7) * 8).to(tl.int32), 0 * byte, 8, 128)
    elif LOW == 8:
        values = _code_values(words ^ ~0x7F7F7F7F, 8 * byte, 8, 128)
    elif L.trits:
        place = column % L.block // 32
        at = header + 2 * L.halves + place // 4 * 12
        late = tl.where(step == 5, _read(panels, at, mask, tl.int32), _read(panels, at + 4, mask, tl.int32))
        late = tl.where(step == 7, _read(panels, at + 8, mask, tl.int32), late) >> 8 * byte + place % 4 * 2 & 3
        power = (tl.full((), _POWERS, tl.int64) >> 8 * step).to(tl.int32) & 255
        early = (((words >> 8 * byte & 255) ^ 128) * power & 255) * 3 >> 8
        values = _small_float(tl.where(step < 5, early, late)) - BIAS
    elif LOW == 1:
        values = _code_values(words, 8 * byte + step, 1, 0) * 2 - BIAS
    elif L.bits == 6:
        second = _read(panels, strip + vector * 4 + 4, mask, tl.int32)
        third = _read(panels, strip + vector * 4 + 8, mask, tl.int32)
        even = tl.where(first_step % 4 == 0, words, third)
        odd = tl.where(first_step % 4 == 0, second, words >> 2 ^ second >> 4 ^ third >> 6)
        values = _code_values(tl.where(step == 0, even, odd), 8 * byte, 6, BIAS)
    elif HIGH == 0:
        values = _code_values(words, 8 * byte + LOW * step, LOW, BIAS)
    else:
        high = _read(panels, strip + (LOW + first_step // (8 // HIGH)) * 4, mask, tl.int32)
        high = high >> first_step % (8 // HIGH) * HIGH >> HIGH * step & 0x01010101 * ((1 << HIGH) - 1)
        values = _code_values(words >> LOW * step & 0x01010101 * ((1 << LOW) - 1) | high << LOW, 8 * byte, L.bits, BIAS)
    return values, scale, offset


@triton.jit
def _floats(panels, column, mask, L: tl.constexpr, TYPE: tl.constexpr):
    line = column // L.block * (L.block_bytes // 16) + L.header_bytes // 16 + column % L.block * (L.bits // 8)
    if L.element == "f8":
        values = _e4m3(_read(panels, line, mask, tl.int8))
    elif L.element == "bf16" and not TYPE.is_bf16():
        values = (_read(panels, line, mask, tl.uint16).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        STORED: tl.constexpr = tl.float32 if L.element == "f32" else tl.float16 if L.element == "f16" else tl.bfloat16
        values = _read(panels, line, mask, STORED)
    return values.to(TYPE)


@triton.jit
def read_terms(matrix, slot, rows, first, L: tl.constexpr, COLUMNS: tl.constexpr, TYPE: tl.constexpr):
    """(values, scale, offset) of COLUMNS columns from `first`, a multiple of that. Past the matrix, a weight is 0.

    Only float layouts without blocks give their values as TYPE.
    """
    start = matrix.memory + (slot * matrix.slot_bytes + matrix.panels_at)
    rows = rows[None, None, :]
    panel_lines = matrix.columns // L.block * (L.block_bytes // 16)
    panels = start, (rows // 16).to(tl.int64) * panel_lines, rows % 16
    present = rows < (matrix.rows + 15) // 16 * 16
    WORD: tl.constexpr = word_columns(L)
    column = first + tl.arange(0, COLUMNS // WORD)[:, None, None] * WORD
    mask = present & (column < matrix.columns)
    scale, offset = 1.0, 0.0
    if L.entry > 0:
        grid = start + tl.cast((matrix.rows + 15) // 16, tl.int64) * panel_lines * 16
        values, scale, offset = _grid_integers(panels, grid.to(tl.pointer_type(tl.int32)), column, mask, L)
    elif L.element == "integer":
        values, scale, offset = _integers(panels, column, mask, L)
    elif L.block == 1:
        values = _floats(panels, column, mask, L, TYPE)
    else:
        BLOCKS: tl.constexpr = (COLUMNS + L.block - 1) // L.block
        block = first // L.block + tl.arange(0, BLOCKS)[:, None, None]
        each = _read(panels, block * (L.block_bytes // 16), present & (block * L.block < matrix.columns), tl.float32)
        values = _floats(panels, column, mask, L, tl.float32)
        scale = tl.broadcast_to(each, (BLOCKS, COLUMNS // BLOCKS, rows.shape[2])).reshape(COLUMNS, 1, rows.shape[2])
    return values, scale, offset


@triton.jit
def read_tile(matrix, slot, rows, first, L: tl.constexpr, COLUMNS: tl.constexpr, TYPE: tl.constexpr):
    """The weights themselves, [column, row], before their rows' scales."""
    values, scale, offset = read_terms(matrix, slot, rows, first, L, COLUMNS, TYPE)
    if L.block > 1:
        values *= scale
    if L.offsets:
        values += offset
    return values.to(TYPE).reshape(COLUMNS, rows.shape[0])


@triton.jit
def _row_floats(matrix, slot, rows, at, absent):
    floats = (matrix.memory + (slot * matrix.slot_bytes + at)).to(tl.pointer_type(tl.float32))
    return tl.load(floats + rows, rows < tl.where(at != 0, matrix.rows, 0), other=absent)


@triton.jit
def row_scales(matrix, slot, rows):
    return _row_floats(matrix, slot, rows, matrix.scales_at, 1.0)


@triton.jit
def row_biases(matrix, slot, rows):
    return _row_floats(matrix, slot, rows, matrix.biases_at, 0.0)
