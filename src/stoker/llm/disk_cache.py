"""Opening a model's cache on disk, under a key that covers all that its keys, values and states depend on."""

import hashlib
import platform
from importlib import metadata
from pathlib import Path

import numpy as np

import stoker
from stoker import _native
from stoker.config.schema import human
from stoker.engine.cache.store import Store, cache_folder, make_private, size_bound
from stoker.graph.adapters import adapter_indexes
from stoker.graph.cache import CacheLayout
from stoker.graph.drafter import DrafterProgram
from stoker.llm.bundle import Bundle
from stoker.planning.plan import Plan

_ARITHMETIC = ("backends", "chat/images", "checkpoint", "engine", "graph", "models")


def open_store(bundle: Bundle, plan: Plan, layout: CacheLayout) -> tuple[Store | None, str | None]:
    """The store, and a line that says where it is or why there is none."""
    config = bundle.config
    if not config.disk_cache or not bundle.sized.head or not plan.placement.memory.idle_bytes:
        return None, None
    if plan.placement.ranks > 1:
        return None, "no cache on disk, since each rank holds only a part of it"
    size, line = prepare_folder(config.disk_cache)
    if size is None:
        return None, line
    terms, draft = repr((_terms(bundle, plan), layout)), bundle.draft if plan.draft else None
    identities = [bundle.identity, *([draft.identity] if draft and isinstance(draft.sized, DrafterProgram) else [])]

    def key() -> str:
        return hashlib.sha256("".join([*(each.digest for each in identities), terms]).encode()).hexdigest()[:32]

    return Store(cache_folder(), size, key), line


def prepare_folder(most: int) -> tuple[int | None, str]:
    """The bytes that it may hold, if it can be used, and the line that says so."""
    try:
        make_private(folder := cache_folder())
        size = size_bound(folder, most)
    except OSError as error:
        return None, f"no cache on disk, since {folder} cannot be used: {error.strerror}"
    return size, f"up to {human(size)} of long prompts in {folder}; `stoker ctl flush` erases them"


def _terms(bundle: Bundle, plan: Plan) -> list[object]:
    config, placement = bundle.config, plan.placement
    terms: list[object] = [arithmetic_version(), list(adapter_indexes(bundle.adapters.values()))]
    terms += config.kv_cache_dtype, config.max_model_len, config.vision_device, placement.stages
    if not placement.native:
        terms += placement.dtype, config.triton, metadata.version("torch"), [gpu.name for gpu in plan.hardware.gpus]
    return terms


def arithmetic_version() -> str:
    """A digest of the code itself, since a number would in the end be left as it was by a change of rounding."""
    package = Path(stoker.__file__).parent
    sources = sorted(path for part in _ARITHMETIC for path in (package / part).rglob("*.py"))
    digest = hashlib.sha256(repr((np.__version__, platform.machine(), platform.libc_ver())).encode())
    for path in (Path(_native.__file__), *sources):
        digest.update(path.read_bytes())
    return digest.hexdigest()
