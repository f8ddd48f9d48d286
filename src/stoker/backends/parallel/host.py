"""Starting this host's workers, and `stoker serve` on a host other than 0, which does nothing else."""

import logging
import pickle
import subprocess
from typing import NamedTuple

from stoker.config import Config
from stoker.planning.plan import Placement
from stoker.system.children import Link, spawn

log = logging.getLogger("stoker")

# What a worker on another host tells the process that started it, unless it is an error.
JOINED, READY, STOPPED = "joined", "ready", "stopped"


class Assignment(NamedTuple):
    config: Config
    placement: Placement
    rank: int


def start_worker(assignment: Assignment, *, own_session: bool) -> tuple[subprocess.Popen[bytes], Link]:
    process, link = spawn("stoker.llm.workers", own_session=own_session)
    link.send(pickle.dumps(assignment))
    return process, link
