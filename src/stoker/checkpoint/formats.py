"""How weights are stored: one row a format."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Format:
    """A row of weights is a run of blocks, each `block_bytes` long and holding `block_size` weights.

    A `compact` one is stored in the same way, and is packed into less memory, where it decodes more slowly.
    """

    name: str
    block_size: int
    block_bytes: int
    compact: bool = field(default=False, compare=False)

    @property
    def packing(self) -> str:
        """Its name to the kernels."""
        return f"{self.name}_COMPACT" if self.compact else self.name

    @property
    def quantized(self) -> bool:
        return self.block_bytes < 2 * self.block_size

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


def _by_name(*formats: Format) -> dict[str, Format]:
    return {format.packing: format for format in formats}


FLOAT_FORMATS = _by_name(Format("F32", 1, 4), Format("F16", 1, 2), Format("BF16", 1, 2))

GGUF_FORMATS = FLOAT_FORMATS | _by_name(
    Format("Q8_0", 32, 34),
    Format("Q4_0", 32, 18),
    Format("Q4_1", 32, 20),
    Format("Q5_0", 32, 22),
    Format("Q5_1", 32, 24),
    Format("Q2_K", 256, 84),
    Format("Q3_K", 256, 110),
    Format("Q4_K", 256, 144),
    Format("Q5_K", 256, 176),
    Format("Q6_K", 256, 210),
    Format("IQ4_NL", 32, 18),
    Format("IQ4_XS", 256, 136),
    Format("IQ3_S", 256, 110),
    Format("IQ3_XXS", 256, 98),
    Format("IQ2_S", 256, 82),
    Format("IQ2_XS", 256, 74),
    Format("IQ2_XXS", 256, 66),
    Format("IQ1_M", 256, 56),
    Format("IQ1_S", 256, 50),
    Format("TQ2_0", 256, 66),
    Format("TQ1_0", 256, 54),
    Format("Q2_0", 64, 18),
    Format("PQ2_0", 128, 34),
    Format("Q1_0", 128, 18),
    Format("MXFP4", 32, 17),
    Format("NVFP4", 64, 36),
)

COMPACT_FORMATS = {name: replace(GGUF_FORMATS[name], compact=True) for name in ("IQ3_S", "IQ3_XXS")}

# All that the kernels read. Safetensors keeps scales apart from codes, and `quantized/` joins them into these blocks,
# where byte j of four-bit codes holds code 2j in its low half and 2j + 1 in its high one.
FORMATS = GGUF_FORMATS | _by_name(
    *COMPACT_FORMATS.values(),
    Format("F8_E4M3", 1, 1),
    Format("F8_E4M3_B128", 128, 132),  # an F32 scale, codes
    Format("MXFP4_PAIRS", 32, 17),  # an E8M0 scale, codes
    Format("NVFP4_PAIRS", 32, 18),  # two E4M3 scales, codes
    Format("INT4_G32", 32, 19),  # an F16 scale, a byte of zero point, codes
    Format("INT4_G128", 128, 67),
)

# What a model's safetensors may hold. All but the floats are parts of quantised weights.
SAFETENSORS_TYPES = FLOAT_FORMATS | _by_name(
    FORMATS["F8_E4M3"],
    Format("F8_E8M0", 1, 1),
    Format("U8", 1, 1),
    Format("I8", 1, 1),
    Format("I32", 1, 4),
    Format("I64", 1, 8),
)
