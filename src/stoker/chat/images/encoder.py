"""A loaded vision tower, which turns pieces of images into embeddings."""

import pickle
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from stoker.backends.cpu.rows import NativeRows
from stoker.backends.cpu.threads import compute_pool
from stoker.chat.images.outline import TowerOutline, state_of_files, tower_dtype
from stoker.checkpoint.tower import reopen_tower
from stoker.checkpoint.weight import Bytes, Floats
from stoker.errors import EngineError, ModelError
from stoker.graph.program import Program
from stoker.models.module import Module
from stoker.planning.torch_build import require_torch
from stoker.system.resources import usable_cores
from stoker.system.supervisor import Answer, Service

Check = Callable[[], None]
Rows = Callable[[Sequence[Floats], NDArray[np.int32] | None, Check], Floats]
_SECONDS, _SECONDS_A_BYTE = 600.0, 1e-4  # for a piece, which may have to wait for loading, or run on a slow CPU


class Encoder:
    """In this process. One thread at a time may use it."""

    def __init__(self, outline: TowerOutline) -> None:
        self._tower = tower = outline.tower
        if state_of_files(outline.path) != outline.files:
            raise ModelError("the model's files have changed since it was loaded; load it again")
        body, merger, self._places = tower.trace(Module(reopen_tower(outline.path, outline.model_config).weights))
        tokens = tower.largest_piece(outline.config.max_image_tokens)
        load = _on_torch(outline) if outline.on_torch else _on_native(outline)
        rows = tokens * tower.merge**2 + 1  # there may be a class token
        self._body, self._merger = load(body, rows), load(merger, tokens)

    def encode(self, piece: Bytes, check: Check) -> Floats:
        """A row for each token. `check` is called now and then, and may raise to give up."""
        inputs, places = self._tower.inputs(piece, self._places)
        hidden = self._body(inputs, np.vstack([np.zeros_like(places[0]), places]), check)
        embeddings = self._merger([self._tower.merged(hidden)], None, check)
        if not np.isfinite(embeddings).all():
            raise EngineError("the vision tower's output is not finite, so its weights are probably corrupt")
        return embeddings


def _on_native(outline: TowerOutline) -> Callable[[Program, int], Rows]:
    return lambda program, rows: NativeRows(program, rows, compute_pool(outline.config.threads))


def _on_torch(outline: TowerOutline) -> Callable[[Program, int], Rows]:
    require_torch("vision_device")
    import torch

    from stoker.backends.staged import kernels_for
    from stoker.backends.torch.device import Device
    from stoker.backends.torch.reference import ReferenceKernels
    from stoker.backends.torch.rows import TorchRows

    device, dtype, threads = Device(outline.device), tower_dtype(outline), outline.config.threads or usable_cores()
    torch.set_num_threads(threads)
    kernels = (
        kernels_for(device, getattr(torch, dtype)) if outline.config.triton else ReferenceKernels(getattr(torch, dtype))
    )
    return lambda program, rows: TorchRows(program, rows, device, kernels, dtype, threads)


class ProcessEncoder:
    """An `Encoder` on the torch back end, in a process that ends when nothing refers to this, and after a failure.

    The server imports no torch, and the engine cannot capture a CUDA graph while another thread uses the GPU.
    """

    def __init__(self, outline: TowerOutline) -> None:
        self._service = Service("the vision tower's process", _prepare, outline)

    def encode(self, piece: Bytes, check: Check) -> Floats:
        check()
        seconds = _SECONDS + _SECONDS_A_BYTE * piece.nbytes
        answer: Floats | str = pickle.loads(self._service.ask(pickle.dumps(piece), seconds))
        if isinstance(answer, str):
            self._service.stop()  # its CUDA context may be spoilt
            raise EngineError(answer)
        return answer


def _prepare(outline: TowerOutline) -> Answer:
    encoder = cache(lambda: Encoder(outline))

    def answer(message: bytearray) -> bytes:
        try:
            return pickle.dumps(encoder().encode(pickle.loads(message), lambda: None))
        except Exception as error:
            return pickle.dumps(str(error).partition("\n")[0] or repr(error))

    return answer
