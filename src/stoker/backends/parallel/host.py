"""Starting this host's workers, and `stoker serve` on a host other than 0, which does nothing else."""

import logging
import pickle
import signal
import subprocess
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from stoker.backends.parallel.terms import local_ranks
from stoker.config import Config
from stoker.engine.process_link import Link, how_it_ended, spawn
from stoker.errors import EngineError, StokerError
from stoker.llm.opening import open_adapted
from stoker.planning.devices import find_hardware
from stoker.planning.plan import Placement
from stoker.planning.planner import place

log = logging.getLogger("stoker")

# What a worker on another host tells the process that started it, unless it is an error.
JOINED, READY, STOPPED = "joined", "ready", "stopped"


class Assignment(NamedTuple):
    config: Config
    placement: Placement
    rank: int


def start_worker(assignment: Assignment, *, own_session: bool) -> tuple[subprocess.Popen[bytes], Link]:
    process, link = spawn("stoker.backends.parallel.worker", own_session=own_session)
    link.send(pickle.dumps(assignment))
    return process, link


def run_workers(config: Config) -> None:
    """Until host 0 stops, or this process is told to. If host 0 restarts its engine, they join it again."""
    config, plan = place(config, open_adapted(config)[1], find_hardware(config))
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while reason := _run_once(config, plan.placement):
            log.error("%s; joining again", reason)


def _run_once(config: Config, placement: Placement) -> str | None:
    """Why they should be started again, if they should."""
    ranks, joined, ready = local_ranks(config), False, 0
    news: SimpleQueue[str | StokerError] = SimpleQueue()
    processes = []
    log.info("Ranks    %s, joining %s:%d", ", ".join(map(str, ranks)), config.master_addr, config.master_port)
    try:
        for rank in ranks:
            process, link = start_worker(Assignment(config, placement, rank), own_session=True)
            processes.append(process)
            threading.Thread(target=_listen, args=(rank, process, link, news), daemon=True).start()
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
        for process in processes:
            process.kill()
            process.wait()


def _listen(rank: int, process: subprocess.Popen[bytes], link: Link, news: SimpleQueue[str | StokerError]) -> None:
    while message := link.receive():
        news.put(pickle.loads(message))
    link.close()
    news.put(EngineError(f"rank {rank} {how_it_ended(process.wait())}"))
