"""Random weights and batches, for checking kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker import _native
from stoker.backends.matrix import Packed
from stoker.backends.torch.kernels import DeviceBatch, ExpertWeights, Run, Weights
from stoker.backends.torch.twins.unpack import unpack

PAGE_TOKENS = 32
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Samples:
    """Everything is drawn on the CPU, so a seed gives the same on every device."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(seed)

    def floats(self, *shape: int) -> Tensor:
        return self._normal(*shape).to(self.device)

    def activations(self, *shape: int) -> Tensor:
        return self.floats(*shape).to(self.dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, dtype=torch.int32).to(self.device)

    def weights(self, format: str, rows: int, columns: int, scaled: bool = True, biased: bool = False) -> Weights:
        """Any codes, with finite scales. If `scaled`, a product's results are about as large as its inputs."""
        packed, memory = self._matrix(format, rows, columns, scaled, biased, 0)
        return Weights(packed, memory.to(self.device))

    def experts(self, formats: Sequence[str], slots: int, hidden: int, inner: int, biased: bool) -> ExpertWeights:
        """`formats` are those of the gate, up and down."""
        parts, blobs, at = [], [], 0
        for format, shape in zip(formats, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True):
            each = [self._matrix(format, *shape, True, biased, at) for _ in range(slots)]
            parts.append(each[0][0])
            blobs.append(torch.stack([memory for _, memory in each]))
            at += blobs[-1].shape[1]
        return ExpertWeights(parts[0], parts[1], parts[2], torch.cat(blobs, 1).to(self.device))

    def batch(
        self,
        spans: Sequence[tuple[int, int]],
        padding: int = 0,
        snapshots: Sequence[tuple[int, int]] = (),
        causal: bool = True,
    ) -> DeviceBatch:
        """A run for each (position, tokens), with the state of its own index, and pages in no order."""
        runs, owners, positions = list[Run](), list[int](), list[int]()
        for index, (position, tokens) in enumerate(spans):
            runs.append(Run(len(owners), tokens, position, index, -1, causal))
            owners += [index] * tokens
            positions += range(position, position + tokens)
        owners, positions = owners + [-1] * padding, positions + [0] * padding
        shape = 1, len(runs) + padding, max(map(sum, spans)) // PAGE_TOKENS + 1
        tables = torch.randperm(shape[1] * shape[2], generator=self._generator).view(shape)
        slots = [dict(snapshots).get(row, -1) for row in range(len(owners))]
        padded = [*runs, *[Run(0, 0, 0, -1, 0, False)] * padding]
        fields = [0] * len(owners), positions, [positions] * 3, owners, slots, padded, tables.tolist()
        a, b, c, d, e, f, g = (torch.tensor(each, dtype=torch.int32, device=self.device) for each in fields)
        return DeviceBatch(a, b, c, d, e, f, g, max(run.tokens for run in runs), runs, snapshots)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _matrix(
        self, format: str, rows: int, columns: int, scaled: bool, biased: bool, at: int
    ) -> tuple[Packed, Tensor]:
        matrix = _native.Matrix(format, rows, columns, scaled, biased)
        plain = Packed.of(_native.Matrix(format, rows, columns, False, False), rows, columns)
        memory = torch.randint(256, (matrix.nbytes,), generator=self._generator, dtype=torch.uint8)
        self._make_finite(plain, memory[: -(-rows // _native.PANEL_ROWS) * plain.panel_bytes])
        terms = memory[matrix.scales_at :].view(torch.float32)
        terms.copy_(self._normal(len(terms)))
        if scaled:
            length = unpack(Weights(plain, memory), 0, 1, torch.float32).norm(dim=1).mean()
            terms[:rows] = (1 + terms[:rows] / 4) / length
        return Packed.of(matrix, rows, columns, at), memory

    def _make_finite(self, packed: Packed, panels: Tensor) -> None:
        layout = packed.layout
        blocks = panels.view(-1, layout.block_bytes)
        header, codes = blocks[:, : layout.header_bytes], blocks[:, layout.header_bytes :]

        def fill(part: Tensor, dtype: torch.dtype, size: float) -> None:
            part.copy_((size * self._normal(len(part), part.shape[1] // dtype.itemsize)).to(dtype).view(torch.uint8))

        if layout.element in _FLOATS:
            fill(codes, _FLOATS[layout.element], 1)
        elif layout.element == "f8":
            codes -= (codes & 0x7F == 0x7F).to(torch.uint8)
            if layout.block > 1:
                fill(header, torch.float32, 0.01)
        elif layout.scales == "e8m0":
            header.remainder_(4).add_(122)
        elif layout.scales == "e4m3":
            header.remainder_(0x7F)
        else:
            fill(header[:, : 2 * _native.PANEL_ROWS * layout.halves], torch.float16, 0.01)
            if layout.scales == "half_zero":
                header[:, 2 * _native.PANEL_ROWS :] &= 15
