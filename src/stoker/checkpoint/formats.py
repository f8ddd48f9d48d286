"""How weights are stored: one row a format."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """A row of weights is a run of blocks, each `block_bytes` long and holding `block_size` weights."""

    name: str
    block_size: int
    block_bytes: int

    @property
    def quantized(self) -> bool:
        return self.block_size > 1

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


FORMATS = {
    format.name: format
    for format in (
        Format("F32", 1, 4),
        Format("F16", 1, 2),
        Format("BF16", 1, 2),
        Format("Q8_0", 32, 34),
        Format("Q4_0", 32, 18),
        Format("Q4_K", 256, 144),
        Format("Q5_K", 256, 176),
        Format("Q6_K", 256, 210),
    )
}
