"""Starting this host's workers, and `stoker serve` on a host other than 0, which does nothing else."""

from typing import NamedTuple

from stoker.config import Config
from stoker.planning.plan import Placement
from stoker.system.children import Child

# What a worker on another host tells the process that started it, unless it is an error.
JOINED, READY, STOPPED = "joined", "ready", "stopped"


class Assignment(NamedTuple):
    config: Config
    placement: Placement
    rank: int


def start_worker(assignment: Assignment, *, own_group: bool) -> Child:
    return Child(f"rank {assignment.rank}", "stoker.llm.workers:main", assignment, own_group=own_group, restless=True)
