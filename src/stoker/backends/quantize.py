"""The pass behind `--quant`: weights are converted as the back end reads them."""

from dataclasses import replace
from functools import cache

from stoker.backends.program import Embed, Program, Projection, Weighted
from stoker.checkpoint.formats import FORMATS, Format
from stoker.checkpoint.quantize import quantized
from stoker.checkpoint.weight import Weight


def quantize_program(program: Program, target: Format) -> Program:
    """Embeddings and the output head keep 8 bits. Routers, and weights that would not shrink, stay as they are."""
    ends = [op for op in program.body if isinstance(op, Embed)] + [
        op for op in program.head if isinstance(op, Weighted)
    ]
    vocabulary = {projection.weight for op in ends for projection in op.projections}

    @cache  # a tied head stays tied
    def convert(weight: Weight) -> Weight:
        format = FORMATS["Q8_0"] if weight in vocabulary else target
        shrinks = format.row_bytes(weight.columns) < weight.format.row_bytes(weight.columns)
        return quantized(weight, format) if shrinks and weight.columns % format.block_size == 0 else weight

    def change(projection: Projection) -> Projection:
        return projection if projection.sensitive else replace(projection, weight=convert(projection.weight))

    return program.rewrite(lambda op: [op.map(change) if isinstance(op, Weighted) else op])
