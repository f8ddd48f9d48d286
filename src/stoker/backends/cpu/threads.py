"""The threads that compute: which cores they run on, and keeping their weights in the memory nearest to them."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby

from stoker import _native
from stoker.system.memory import HUGE_PAGE, PAGE, Bytes, round_up
from stoker.system.processors import Core, core_siblings, run_on, working_cores
from stoker.system.resources import usable_cores


def compute_pool(threads: int | None) -> _native.ThreadPool:
    threads = threads or usable_cores()
    return shared_pool(threads, cores) if (cores := _kept_cores(threads)) else shared_pool(threads)


@cache
def shared_pool(threads: int, cores: tuple[Core, ...] = ()) -> _native.ThreadPool:
    """Each of `cores` is for one thread. The first thread is the caller's, and stays free."""
    pool = _native.ThreadPool(threads, len(_nodes(cores)) or 1)
    for thread, core in enumerate(cores[1:], 1):
        pool.pin(thread, core.cpus)
    return pool


def _kept_cores(threads: int) -> tuple[Core, ...]:
    """Given a thread for every core, each is kept to its own if it might otherwise share a core's vector units, land on
    a slow core, or stray from its memory."""
    cores = working_cores()
    matters = sum(map(len, core_siblings())) > len(cores) or _nodes(cores)
    return cores if threads == len(cores) and matters else ()


def _nodes(cores: tuple[Core, ...]) -> list[list[Core]]:
    """Empty unless there are several, with as many cores each, since each gets an equal share of every product."""
    nodes = [list(own) for _, own in groupby(cores, lambda core: core.node)]
    return nodes if len(nodes) > 1 and len(set(map(len, nodes))) == 1 else []


def spread_over_nodes(matrices: Iterable[Bytes], threads: int) -> None:
    """Puts each node's share of matrices that are still unwritten in its own memory.

    Linux places a page where it is first written. Unlike `mbind`, that needs no privilege in a container.
    """
    nodes = _nodes(_kept_cores(threads))
    matrices = list(matrices) if nodes else []
    for index, cores in enumerate(nodes):
        cpus = [cpu for core in cores for cpu in core.cpus]
        with ThreadPoolExecutor(len(cores), initializer=run_on, initargs=(cpus,)) as pool:
            list(pool.map(_touch, (node_share(memory, index, len(nodes)) for memory in matrices)))


def node_share(memory: Bytes, node: int, nodes: int) -> Bytes:
    """The node's equal run of `memory`, moved to the huge pages whose middles lie in it."""
    start = memory.ctypes.data
    first, last = (
        max(0, round_up(start + len(memory) * edge // nodes - HUGE_PAGE // 2, HUGE_PAGE) - start)
        for edge in (node, node + 1)
    )
    return memory[first:last]


def _touch(memory: Bytes) -> None:
    memory[::PAGE] = 0
