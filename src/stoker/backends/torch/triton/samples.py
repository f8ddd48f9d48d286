"""Random weights and batches, for checking kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker import _native
from stoker.backends.matrix import Packed
from stoker.backends.torch.batches import delta_blocks
from stoker.backends.torch.kernels import Dense, DeviceBatch, Draws, Edits, ExpertWeights, Run, Weights
from stoker.backends.torch.reference.products import unpack
from stoker.checkpoint.grids import packed_grid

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

    def dense(self, rows: int, columns: int, biased: bool = False) -> Dense:
        matrix = (self.floats(rows, columns) * columns**-0.5).to(self.dtype)
        return Dense(matrix, self.activations(rows) if biased else None)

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
        stops, blocks = delta_blocks(np.array(runs, np.int32), np.array(slots, np.int32))
        fields = [0] * len(owners), positions, [positions] * 3, owners, slots, stops, blocks, padded, tables.tolist()
        a, b, c, d, e, f, g, h, i = (torch.tensor(each, dtype=torch.int32, device=self.device) for each in fields)
        return DeviceBatch(a, b, c, d, e, f, g, h, i, max(run.tokens for run in runs), runs, snapshots)

    def sampling(self, vocabulary: int) -> tuple[Tensor, Edits, Draws]:
        """A row for each way to draw. A few tokens stand out, so that rounding does not decide between them."""
        filters = [(0, 0, 1, 0), (1, 0, 1, 0), (1.4, 20, 1, 0), (1, 0, 0.8, 0), (0.8, 0, 1, 0.05), (1, 40, 0.9, 0.01)]
        filters += [(1, vocabulary // 2, 0.95, 0), (1, 0, 0.7, 0.2)]
        rows, words = len(filters), -(-vocabulary // 32)
        logits = self.floats(rows, vocabulary)
        peaks = self.integers(0, vocabulary, rows, 60).long()
        logits.scatter_(1, peaks, 22 + self.floats(rows, vocabulary).gather(1, peaks))
        settings = np.array([(*each, (0.37 * (row + 1)) % 1) for row, each in enumerate(filters)], np.float32)
        counts, masks = self.integers(-6, 5, 2, vocabulary).clamp(min=0), self.integers(-(2**31), 2**31, 2, words)
        slots, masked = (torch.arange(rows, dtype=torch.int32, device=self.device) % n - 1 for n in (3, 2))
        penalties = torch.tensor([[0.5, 0.25, 1.05]] * rows, device=self.device)
        draws = Draws(torch.from_numpy(settings).to(self.device), settings)
        return logits, Edits(counts, slots, penalties, masks, masked), draws

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _matrix(
        self, format: str, rows: int, columns: int, scaled: bool, biased: bool, at: int
    ) -> tuple[Packed, Tensor]:
        matrix = _native.Matrix(format, rows, columns, scaled, biased)
        plain = Packed.of(_native.Matrix(format, rows, columns, False, False), rows, columns)
        memory = torch.randint(256, (matrix.nbytes,), generator=self._generator, dtype=torch.uint8)
        self._make_finite(plain, memory[: plain.grid_at])
        grid = packed_grid(format)
        memory[plain.grid_at :][: len(grid)] = torch.from_numpy(grid)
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
