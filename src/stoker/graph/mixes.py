"""The type that llama.cpp's `llama-quantize` gives each matrix, under a name such as Q4_K_M."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from stoker.checkpoint.quantize import Target
from stoker.graph.ops.attention import Attention
from stoker.graph.ops.experts import Experts
from stoker.graph.ops.products import HeadLinear
from stoker.graph.program import Program, Projection, Weighted

FOR_NARROW_ROWS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}
_LAYER = re.compile(r"\.layers\.([0-9]+)\.")
_ROLES = {
    "keys": (".self_attn.k_proj", ".mixer.k_proj"),
    "values": (".v_proj", ".in_proj_qkv", ".qkv_proj"),
    "output": (".o_proj", ".self_attn.out_proj"),
    "down": (".down_proj", ".w2", ".shared_mlp.output_linear"),
    "unquantized": (".per_layer_model_projection",),
}
_NON_LINEAR = ("IQ4_NL", "IQ4_XS")
_MEDIUM = ("Q4_K_M", "Q5_K_M")
_ATTENTION_OUTPUTS = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}


@dataclass(frozen=True)
class _Mix:
    target: Target
    layers: int
    value_matrices: int
    queries_per_key: int
    experts: int

    def values(self, layer: int) -> str:
        name, chosen, small = self.target.name, self.target.format.name, self.queries_per_key >= 4
        if self.experts == 8:
            return "Q8_0"
        if name == "Q2_K":
            chosen = "Q4_K" if small else "Q3_K"
        elif name == "Q3_K_M":
            chosen = "Q5_K" if layer < 2 else "Q4_K"
        elif name == "Q3_K_L" or (name in _NON_LINEAR and small) or (name == "Q4_K_S" and layer < 4):
            chosen = "Q5_K"
        elif name in _MEDIUM and _is_favoured(layer, self.value_matrices):
            chosen = "Q6_K"
        is_70b = self.layers == 80 and self.queries_per_key > 1
        return "Q5_K" if is_70b and chosen in ("Q3_K", "Q4_K") else chosen

    def attention_output(self) -> str:
        name, usual = self.target.name, self.target.format.name
        if self.experts == 8:
            return "Q5_K" if name in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", *_NON_LINEAR) else usual
        return _ATTENTION_OUTPUTS.get(name, usual)

    def down(self, layer: int) -> str:
        name, calibrated, early = self.target.name, self.target.calibrated, layer < self.layers // 8
        if name == "Q2_K":
            return "Q3_K"
        if name == "Q3_K_M":
            return "Q5_K" if layer < self.layers // 16 else "Q4_K"
        if name in _MEDIUM and _is_favoured(layer, self.layers):
            return "Q6_K"
        if name == "Q3_K_L" or (early and (name == "Q4_K_S" or (name in _NON_LINEAR and not calibrated))):
            return "Q5_K"
        return "Q5_1" if name == "Q5_0" and early and calibrated else self.target.format.name


def _is_favoured(index: int, count: int) -> bool:
    """The first and last eighths, and every third between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def role(projection: Projection) -> str | None:
    """Of the matrices that mixes treat apart, whatever their family calls them."""
    return next((role for role, endings in _ROLES.items() if projection.name.endswith(endings)), None)


def mixed_types(program: Program, target: Target) -> Iterator[tuple[Projection, str]]:
    """Before any fall-back for narrow rows. Routers and DeltaNet's gates are left out."""
    projections = program.projections()
    head = projections[-1].weight if program.head else None
    # llama.cpp counts the matrices of a role, which some layers of a hybrid lack.
    values, downs = (
        list(dict.fromkeys(each.name for each in projections if role(each) == kind)) for kind in ("values", "down")
    )
    # It also asks only the first layer for its heads.
    attending = program.body if values and _layer(values[0]) == 0 else ()
    mix = _Mix(
        target,
        layers=1 + max(_layer(each.name) for each in projections),
        value_matrices=len(values),
        queries_per_key=next((op.inputs[0].width // op.kv_width for op in attending if isinstance(op, Attention)), 1),
        experts=next((op.count for op in program.body if isinstance(op, Experts)), 0),
    )
    for op in program.ops:
        for index, projection in enumerate(op.projections if isinstance(op, Weighted) else ()):
            if projection.sensitive:
                continue
            routed, kind = isinstance(op, Experts), role(projection)
            if not target.format.quantized:
                yield projection, target.format.name
            elif kind == "unquantized":
                yield projection, "BF16"
            elif target.name == "MXFP4_MOE":
                yield projection, "MXFP4" if isinstance(op, Experts | HeadLinear) else "Q8_0"
            elif projection.weight is head:
                yield projection, "Q6_K"
            elif index % 3 == 2 if routed else kind == "down":
                yield projection, mix.down(_layer(projection.name) if mix.experts else downs.index(projection.name))
            elif kind == "values":
                yield projection, mix.values(values.index(projection.name))
            elif kind == "output":
                yield projection, mix.attention_output()
            else:
                yield projection, "Q8_0" if kind == "keys" and mix.experts == 8 else target.format.name


def _layer(name: str) -> int:
    return int(found[1]) if (found := _LAYER.search(name)) else 0
