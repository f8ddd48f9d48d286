"""What an engine is doing, and has done since it started."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    """`running` and `waiting` count sequences. The cache's idle bytes are part of its used bytes.

    `cached_tokens` are those of `prompt_tokens` that were not computed, and `accepted_tokens` are those of
    `drafted_tokens` that were right.
    """

    running: int = 0
    waiting: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    cache_used_bytes: int = 0
    cache_idle_bytes: int = 0
    cache_total_bytes: int = 0
    compute_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
