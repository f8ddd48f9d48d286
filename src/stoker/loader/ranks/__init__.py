"""Tensor parallelism: a process for each rank, on one host or several. Rank 0 schedules and samples."""

from stoker.loader.ranks.host import run_workers
from stoker.loader.ranks.leader import load_ranks

__all__ = ["load_ranks", "run_workers"]
