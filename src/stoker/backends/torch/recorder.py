"""Capturing launches as a CUDA graph."""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

Work = Callable[[], object]
Recorder = Callable[[Work], Work]
"""Calls its argument, whose launches it may only record, and returns what replays them. Recordings share memory."""


class CudaRecorder:
    """For the current device. `torch.cuda.graph` would use one stream for all devices, and wait before each piece."""

    def __init__(self) -> None:
        torch.cuda.empty_cache()  # the allocator cannot make room during a capture
        self._device, self._pool = torch.cuda.current_device(), torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        graph, stream, collects = torch.cuda.CUDAGraph(), _capture_stream(self._device), gc.isenabled()
        stream.wait_stream(torch.cuda.current_stream())
        gc.disable()  # freeing an old graph would spoil the capture
        try:
            with torch.cuda.stream(stream):
                # cuBLAS keeps a workspace for each thread and stream, which must not come from the graphs' pool.
                torch.cuda.current_blas_handle()
                # Other threads may pin memory or watch collectives meanwhile.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                except BaseException:
                    with suppress(RuntimeError):
                        self._end(graph)
                    raise
                self._end(graph)
        finally:
            if collects:
                gc.enable()
        torch.cuda.current_stream().wait_stream(stream)
        return graph.replay

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # The allocator would believe that the capture goes on, and never again give memory back.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device, self._pool)
            raise


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
