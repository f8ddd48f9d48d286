"""Rank 0: it gathers the others, agrees on sizes with them, and then runs each step on all."""

import atexit
import logging
import socket
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from stoker.backends.parallel import messages, network, terms
from stoker.backends.parallel.host import Assignment, start_worker
from stoker.backends.parallel.network import Followers
from stoker.backends.runner import Batch, Reading
from stoker.backends.runners import check_first_pass
from stoker.config import Config
from stoker.errors import ConfigError, EngineError
from stoker.graph.program import Program
from stoker.graph.shard import shard_program
from stoker.planning.plan import Placement
from stoker.system.progress import Progress, no_progress

if TYPE_CHECKING:
    from stoker.backends.parallel.rank import Rank

log = logging.getLogger("stoker")


class ParallelRunner:
    """A `Runner`. A step costs each follower one message and one answer, and cache copies travel with the next."""

    def __init__(self, own: "Rank", followers: Followers) -> None:
        self.layout, self.vocab_size = own.runner.layout, own.runner.vocab_size
        self._own, self._followers = own, followers
        self._moves: list[tuple[int, int, int | None]] = []
        atexit.register(self.close)

    def step(self, batch: Batch) -> list[Reading]:
        self._followers.send(messages.Step.of(self._moves, batch))
        self._moves = []
        try:
            readings = self._own.step(batch)
        except EngineError as error:
            raise self._followers.fail(f"rank 0 failed: {error}") from None
        except Exception:
            self._answers()
            raise
        for rank, answer in self._answers().items():
            if answer.failure:
                raise (MemoryError if answer.failure == "memory" else RuntimeError)(f"on rank {rank}: {answer.text}")
        return readings

    def copy_slot(self, pool: int, source: int, target: int) -> None:
        self._own.runner.copy_slot(pool, source, target)
        self._moves.append((pool, source, target))

    def discard_slot(self, pool: int, slot: int) -> None:
        self._own.runner.discard_slot(pool, slot)
        self._moves.append((pool, slot, None))

    def shed_memory(self) -> str | None:
        self._followers.send(messages.Shed())
        shed = [self._own.runner.shed_memory(), *(answer.text for answer in self._answers().values())]
        return next(filter(None, shed), None)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._followers.close()

    def _answers(self) -> dict[int, messages.Done]:
        return {rank: each for rank, each in self._followers.gather().items() if isinstance(each, messages.Done)}


def load_ranks(
    config: Config, program: Program, placement: Placement, progress: Progress = no_progress
) -> tuple[ParallelRunner, Placement]:
    """`placement` fits this host's ranks. The one that comes back has the sizes of all hosts."""
    followers = Followers()
    try:
        return _load(config, program, placement, progress, followers)
    except BaseException:
        followers.close(for_good=False)
        raise


def _load(
    config: Config, program: Program, placement: Placement, progress: Progress, followers: Followers
) -> tuple[ParallelRunner, Placement]:
    size, own_terms, address = config.tensor_parallel_size, terms.terms_of(placement), network.LOOPBACK
    with ExitStack() as stack:
        listener: socket.socket | None = None
        if config.nnodes > 1:
            listener = stack.enter_context(network.listen(config.master_addr, config.master_port or 0))
        for rank in terms.local_ranks(config)[1:]:
            child = start_worker(Assignment(config, placement, rank), own_group=False)
            followers.add(rank, child.link, child)

        from stoker.backends.parallel import group  # while the workers import torch too
        from stoker.backends.parallel.rank import Rank, kernel_identity

        identity = terms.identity(config, program, placement)
        config, placement = terms.on_own_device(config, placement, 0)
        identity |= kernel_identity(config, placement)
        for rank, hello in followers.gather().items():
            if isinstance(hello, messages.Hello) and (reason := terms.difference(identity, hello.identity, rank)):
                raise ConfigError(f"the ranks must be alike, and {reason}")
        offers = [own_terms]
        if listener:
            for hello, link in network.admit(listener, range(config.local_ranks, size), identity):
                address = link.socket.getsockname()[0]
                followers.add(hello.rank, link)
                offers.append(hello.terms)

    agreed, store = terms.least(offers), group.open_store(address)
    followers.send(messages.Welcome(agreed, store.port, address))
    if agreed != own_terms:
        log.info("Ranks    another host has less room, so its sizes apply to all")
    placement = terms.on_terms(placement, agreed)

    def barrier() -> None:
        followers.gather()
        followers.send(messages.Go())

    own = Rank(config, shard_program(program, 0, size), placement, 0, store, address, barrier, progress)
    followers.gather()
    log.info("Ranks    %d on %d host%s, over %s", size, config.nnodes, "s" * (config.nnodes > 1), own.transport)
    memory = terms.within_slots(placement.memory, own.runner.layout)
    runner = ParallelRunner(own, followers)
    check_first_pass(config, runner)
    return runner, replace(placement, memory=memory)
