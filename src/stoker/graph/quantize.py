"""The pass behind `--quant`: weights are converted as the back end reads them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from stoker.checkpoint.formats import Format
from stoker.checkpoint.quantize import nvfp4_scale, quantized
from stoker.graph.policy import choose_formats, report_formats, shrinks
from stoker.graph.program import Program, Projection, Weighted


def quantize_program(
    program: Program, target: Format, threads: int, *, report: bool = True, sizes_only: bool = False
) -> Program:
    """Weights that would not shrink stay as they are, and a tied head stays tied."""
    formats = choose_formats(program, target)
    rounded = [
        each for each in program.projections() if each.name in formats and shrinks(each.weight, formats[each.name])
    ]
    if report:
        report_formats(program, target, formats, {each.name for each in rounded})
    changes = {each.weight: formats[each.name] for each in rounded}
    scaled = [weight for weight, format in changes.items() if format.name == "NVFP4"]
    with ThreadPoolExecutor(threads) as pool:
        scales = dict(zip(scaled, [1.0] * len(scaled) if sizes_only else pool.map(nvfp4_scale, scaled), strict=True))
    converted = {weight: quantized(weight, format, scale=scales.get(weight)) for weight, format in changes.items()}

    def change(projection: Projection) -> Projection:
        return replace(projection, weight=converted.get(projection.weight, projection.weight))

    return program.rewrite(lambda op: [op.map(change) if isinstance(op, Weighted) else op])
