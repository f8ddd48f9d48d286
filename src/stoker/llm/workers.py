"""The process of a rank other than 0. It does as rank 0 says, and exits once a link to it or to its parent breaks."""

import logging
import os
import pickle
import signal
import threading
import time
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn, TypeVar

import msgspec

from stoker.backends.parallel import host, messages, network, terms
from stoker.backends.parallel.host import READY, STOPPED, Assignment, start_worker
from stoker.backends.parallel.terms import local_ranks
from stoker.config import Config
from stoker.errors import ConfigError, EngineError, StokerError
from stoker.graph.shard import shard_program
from stoker.llm.bundle import Bundle, open_bundle
from stoker.planning.devices import find_hardware
from stoker.planning.plan import ModelOutline, Placement
from stoker.planning.planner import plan_model, warnings_of
from stoker.system.children import Child, ChildError, Link

if TYPE_CHECKING:
    from stoker.backends.parallel.rank import Rank

log = logging.getLogger("stoker")

_Expected = TypeVar("_Expected", bound=messages.Message)
_LONGEST_TEXT = 2000
_PULSE_SECONDS = 0.2


def main(parent: Link, assignment: Assignment) -> None:
    threading.Thread(target=_pulse, name="stoker-pulse", daemon=True).start()
    _Worker(parent, assignment).run()


def _pulse() -> NoReturn:
    """Uses a little processor time, by which the parent tells an idle rank from a stopped one."""
    while True:
        time.sleep(_PULSE_SECONDS)


class _Worker:
    """On host 0 the parent is rank 0. Elsewhere it only supervises, and rank 0 is reached over TCP."""

    def __init__(self, parent: Link, assignment: host.Assignment) -> None:
        self._parent, self._assignment = parent, assignment
        self._remote = assignment.config.node_rank > 0
        self._leader = None if self._remote else parent
        self._orders: SimpleQueue[messages.Order] = SimpleQueue()
        self._telling = threading.Lock()
        threading.Thread(target=self._listen, args=(parent,), daemon=True).start()

    def run(self) -> NoReturn:
        try:
            own = self._load()
            while True:
                self._reply(self._obey(own, self._orders.get()))
        except Exception as error:
            if not isinstance(error, StokerError):
                log.exception("failed")
                error = EngineError(repr(error))
            self._reply(messages.Done("fatal", str(error)[:_LONGEST_TEXT]))
            self._exit(error)

    def _load(self) -> "Rank":
        config, placement, rank = self._assignment
        logging.basicConfig(format=f"rank {rank}: %(message)s")
        program = _open_shared(config, quiet=True).program  # rank 0 has said all that there is to say of it

        from stoker.backends.parallel import group
        from stoker.backends.parallel.rank import Rank, kernel_identity

        identity = terms.identity(config, program, placement)
        config, placement = terms.on_own_device(config, placement, rank)
        hello = messages.Hello(identity | kernel_identity(config, placement), rank, terms.terms_of(placement))
        if self._leader is None:
            self._leader = network.dial(config.master_addr, config.master_port or 0)
            threading.Thread(target=self._listen, args=(self._leader,), daemon=True).start()
        self._reply(hello)
        welcome = self._expect(messages.Welcome)
        self._tell(host.JOINED)
        address = meeting = welcome.address
        if self._remote:
            address, meeting = self._leader.socket.getsockname()[0], self._leader.socket.getpeername()[0]
        placement = terms.on_terms(placement, welcome.terms)

        def barrier() -> None:
            self._reply(messages.Done())
            self._expect(messages.Go)

        shard = shard_program(program, rank, config.tensor_parallel_size)
        own = Rank(config, shard, placement, rank, group.reach_store(meeting, welcome.store_port), address, barrier)
        self._reply(messages.Done())
        self._tell(host.READY)
        return own

    def _obey(self, own: "Rank", order: messages.Order) -> messages.Done:
        if not isinstance(order, messages.Step):
            return messages.Done(text=own.runner.shed_memory())
        for pool, slot, target in order.moves:
            if target is None:
                own.runner.discard_slot(pool, slot)
            else:
                own.runner.copy_slot(pool, slot, target)
        batch = order.batch()
        try:
            own.step(batch)
        except EngineError:
            raise
        except Exception as error:
            return messages.Done("memory" if isinstance(error, MemoryError) else "step", str(error)[:_LONGEST_TEXT])
        return messages.Done()

    def _expect(self, kind: type[_Expected]) -> _Expected:
        if not isinstance(order := self._orders.get(), kind):
            raise EngineError(f"rank 0 sent {type(order).__name__} in place of {kind.__name__}")
        return order

    def _reply(self, reply: messages.Reply) -> None:
        if self._leader:
            self._leader.send(messages.encode(reply))

    def _listen(self, link: Link) -> NoReturn:
        with suppress(msgspec.DecodeError):
            while data := link.receive(network.LONGEST_ORDER):
                match order := messages.decode_order(data):
                    case messages.Stop():
                        self._exit(host.STOPPED)
                    case messages.Refusal():
                        self._exit(ConfigError(f"host 0 refused this host: {order.reason}"))
                self._orders.put(order)
        self._exit(EngineError("host 0 hung up"))

    def _tell(self, news: str | StokerError) -> None:
        if self._remote:
            with self._telling:
                self._parent.send(pickle.dumps(news))

    def _exit(self, outcome: str | StokerError) -> NoReturn:
        self._tell(outcome)
        os._exit(0 if outcome == host.STOPPED else 1)  # the main thread may be inside a collective


def _open_shared(config: Config, quiet: bool = False) -> Bundle:
    """A draft model and a reward model are rank 0's alone."""
    return open_bundle(replace(config, draft="none", reward_model=None), quiet=quiet)


def run_workers(config: Config) -> None:
    """Until host 0 stops, or this process is told to. If host 0 restarts its engine, they join it again."""
    plan = plan_model(ModelOutline(config, _open_shared(config).sized), find_hardware(config))
    for warning in warnings_of(config, plan):
        log.warning("%s", warning)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while reason := _run_once(config, plan.placement):
            log.error("%s; joining again", reason)


def _run_once(config: Config, placement: Placement) -> str | None:
    """Why they should be started again, if they should."""
    ranks, joined, ready = local_ranks(config), False, 0
    news: SimpleQueue[str | StokerError] = SimpleQueue()
    children = []
    log.info("Ranks    %s, joining %s:%d", ", ".join(map(str, ranks)), config.master_addr, config.master_port)
    try:
        for rank in ranks:
            children.append(child := start_worker(Assignment(config, placement, rank), own_group=True))
            threading.Thread(target=_listen, args=(child, news), daemon=True).start()
        while (item := news.get()) != STOPPED:
            if isinstance(item, EngineError) and joined:
                return str(item)
            if isinstance(item, StokerError):
                raise item
            joined = True
            if item == READY and (ready := ready + 1) == len(ranks):
                log.info("Ready    host 0 takes the requests")
        return None
    finally:
        for child in children:
            child.stop()


def _listen(child: Child, news: SimpleQueue[str | StokerError]) -> None:
    try:
        while True:
            news.put(pickle.loads(child.ask()))
    except ChildError as error:
        news.put(error)
