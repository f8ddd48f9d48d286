"""The ranks' torch.distributed group: NCCL on GPUs, gloo on the CPU."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from stoker.backends.parallel.network import listen
from stoker.errors import ConfigError

Reduce = Callable[[torch.Tensor], object]
"""Sums a tensor over the ranks, in place."""

# Only a frozen rank meets it. Idle ranks wait on their links, loading ends in a barrier, and a death breaks a link.
_TIMEOUT = timedelta(minutes=10)


def open_store(address: str) -> TCPStore:
    """On a socket of ours, since torch's own would listen on every interface."""
    listener = listen(address, 0)
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def reach_store(address: str, port: int) -> TCPStore:
    return TCPStore(address, port, timeout=_TIMEOUT)


def join_group(store: Store, rank: int, size: int, device: torch.device, address: str, one_host: bool) -> Reduce:
    """`address` is this rank's, on the network that joins the hosts. Returns once all have joined."""
    if device.type == "cuda":
        return _nccl(store, rank, size, device, one_host)
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()  # by default gloo listens wherever the host's name resolves
    options._devices, options._timeout = [gloo.create_device(hostname=address)], _TIMEOUT
    group = gloo(store, rank, size, options)
    return lambda x: group.allreduce([x]).wait()


def _nccl(store: Store, rank: int, size: int, device: torch.device, one_host: bool) -> Reduce:
    if not dist.is_nccl_available():
        raise ConfigError("this build of PyTorch has no NCCL, which tensor_parallel_size needs on GPUs")
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=" + socket.if_indextoname(1))  # Linux's loopback
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size, timeout=_TIMEOUT, device_id=device)
    # NCCL connects and takes its buffers on first use, which must not be under a capture or with memory full.
    for count in (1, 1 << 22):
        dist.all_reduce(torch.zeros(count, device=device))
    torch.cuda.synchronize(device)
    return dist.all_reduce
