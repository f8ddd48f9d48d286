"""Changes to a server's models while it runs: keeping up with the library, and adding or removing one."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.checkpoint import library
from stoker.checkpoint.hub_name import HubName, NoSuchModelError, parse_hub_name
from stoker.checkpoint.leases import InUseError
from stoker.checkpoint.library import Listed, choose, list_library
from stoker.checkpoint.open import open_model_or_adapter, with_near_miss
from stoker.checkpoint.recipes import find_recipe
from stoker.checkpoint.selection import is_adapter, list_folder
from stoker.config import Config, ServerConfig
from stoker.config.server import ServedConfig, name_key, split_name, table_of
from stoker.errors import ConfigError, ModelError, RequestError, StokerError
from stoker.llm.bundle import open_bundle
from stoker.planning.hardware import Hardware
from stoker.planning.sharing import budget_of, share_on_demand, share_out
from stoker.server.http.errors import HttpError
from stoker.server.pool import Entry, Pool, not_in_library

if TYPE_CHECKING:
    from stoker.checkpoint.pull import Report

_KEEP_ALIVE_SECONDS = 300
logger = logging.getLogger("stoker")


def list_models(config: ServerConfig, problems: list[str] | None = None) -> list[Listed]:
    """The library, and the models that tables of the settings file name."""
    own = [Listed(name, "settings", table["model"]) for name, table in config.models.items() if "model" in table]
    taken = {name_key(each.name) for each in own}
    return [*own, *(each for each in list_library(problems) if name_key(each.name) not in taken)]


def examine(listed: Listed, config: ServerConfig, machine: Hardware) -> Entry | str:
    """Or why stoker cannot run it. Only headers are read, and nothing is downloaded."""
    try:
        entry = _planned(config.for_model(listed.name, listed.source, offline=True), machine, config.memory_budget)
    except Exception as error:  # whatever one model's files hold, the others are served
        if not isinstance(error, StokerError):
            logger.exception("%s cannot be examined", listed.name)
        return str(error).removeprefix(f"{listed.source}: ")
    entry.listed = listed
    return entry


def _planned(config: ServedConfig, machine: Hardware, budget: int | None) -> Entry:
    entry = Entry(config, keep_alive=_KEEP_ALIVE_SECONDS if config.keep_alive is None else config.keep_alive)
    outline = open_bundle(config, entry.pins, quiet=True).outline
    try:
        entry.allot(share_on_demand(outline, machine, budget), machine)
    except ConfigError as error:
        entry.misfit, entry.context = str(error).replace(config.model, config.name), outline.program.context
    return entry


def pullable(name: str) -> HubName:
    hub = parse_hub_name(name.removesuffix(":latest"))
    if find_recipe(name):
        raise RequestError(f"{name} was made from another model, so there is nothing to pull", "model")
    if not hub or len(hub.revisions) > 1 or (hub.quant and "/" not in hub.id):
        raise RequestError(f"{name!r:.200} is not a Hugging Face model, such as owner/name-GGUF:Q4_K_M", "model")
    return hub


def pull(hub: HubName, config: Config, report: "Report") -> Path:
    """Blocks. A model that stoker cannot run is refused from its headers, before its weights are downloaded."""
    from stoker.checkpoint.pull import Pull

    def check(path: Path) -> None:
        open_bundle(Config(model=str(path)), headers_only=True)

    try:
        path = Pull(hub.id, hub.revision, config.hf_token, report).run(hub.quant, config.offline, check)
    except NoSuchModelError as error:
        raise with_near_miss(error, hub.id) from None
    if is_adapter(list_folder(path)):
        open_model_or_adapter(str(path), token=config.hf_token)  # which downloads its base
    return path


class Library:
    """Changes take turns on the event loop, and read files on threads."""

    def __init__(self, pool: Pool, config: ServerConfig) -> None:
        self.config, self.pool = config, pool
        self.listing: list[Listed] = []
        self._examined: dict[str, tuple[Listed, Entry | str]] = {}
        self._added: list[Entry] = []
        self._reported: set[str] = set()
        self._turn = asyncio.Lock()
        if pool.is_library and config.models:  # a mistake in a table is told at the start, while the user looks
            self._examined = self._scan()

    async def refresh(self) -> None:
        """Takes in what has been downloaded, made, changed or removed since, by this process or another."""
        if self.pool.is_library:
            async with self._turn:
                await self._refresh()

    async def find(self, asked: str | None) -> tuple[Entry, str]:
        """As `Pool.find`. A request to a model that is loaded reads no file."""
        if self.pool.is_library and not any(each.model and asked in each.names for each in self.pool.entries):
            await self.refresh()
            listed = choose(asked or "", self.listing)
            if listed and isinstance(problem := self._examined[listed.name][1], str):
                raise HttpError(404, f"{listed.name} cannot be run: {problem}", "model", "model_not_found")
        return self.pool.find(asked)

    def check_served(self) -> None:
        if not self.pool.is_library:
            message = "this server has only the models that it was given; `stoker serve` with none serves the library"
            raise HttpError(403, message, code="no_library")

    def named(self, asked: str, *, guess: bool = True) -> Listed:
        self.check_served()
        if not (listed := choose(asked, self.listing, guess=guess)):
            raise not_in_library(asked, (each.name for each in self.listing))
        return listed

    async def add(self, model: str) -> Entry:
        """`[NAME=]PATH`, of a model on this machine. It stays, as one on the command line does."""
        pool, config = self.pool, self.config
        if not pool.machine or config.uses_ray:
            raise RequestError("a model cannot be added to a server with replicas or tensor parallelism", "model")
        async with self._turn:
            try:
                entry = await asyncio.to_thread(self._open, model, pool.machine)
            except ModelError as error:
                cause = str(error).replace("offline mode is on", "only `stoker pull` downloads")
                raise HttpError(404, cause, "model", "model_not_found") from None
            except ConfigError as error:
                raise RequestError(str(error), "model") from None
            if same := [each for each in pool.entries if each.config == entry.config]:
                return same[0]
            if taken := set(map(name_key, entry.names)) & set(map(name_key, pool.names)):
                raise HttpError(409, f"the name {min(taken)!r} is taken; choose another with NAME=PATH", "model")
            if not pool.budget:  # its one model had the machine to itself
                [first] = pool.entries
                bundle = await asyncio.to_thread(open_bundle, first.config, first.pins, quiet=True)
                first.allot(share_out([bundle.outline], pool.machine, None)[0], pool.machine)
                pool.budget = budget_of(None, pool.machine)
            self._added.append(entry)
            pool.serve([*pool.entries, entry])
        return entry

    async def remove(self, asked: str) -> None:
        """A model that is loaded is unloaded first, and one that has requests is refused."""
        async with self._turn:
            model = self.named(asked, guess=False)
            entries = [each for each in self.pool.entries if each.listed == model]
            try:
                library.check_removable(model, self.listing)
                if any(each.users or each.waiters for each in entries):
                    raise InUseError(f"{model.name} is answering a request; try again when it has finished")
                del self._examined[model.name]
                self.pool.serve([each for each in self.pool.entries if each not in entries])
                for entry in entries:
                    await self.pool.unload(entry)
                await asyncio.to_thread(library.remove, model, self.listing)
            except ModelError as error:
                raise HttpError(409 if isinstance(error, InUseError) else 403, str(error), "model") from None
            except ConfigError as error:
                raise HttpError(500, str(error)) from None
            finally:
                await self._refresh()
        logger.info("Removed  %s", model.name)

    async def _refresh(self) -> None:
        self._examined = await asyncio.to_thread(self._scan)
        self.listing = [listed for listed, _ in self._examined.values()]
        taken = {name_key(name) for entry in self._added for name in entry.names}
        entries = (entry for _, entry in self._examined.values() if isinstance(entry, Entry))
        self.pool.serve([*(each for each in entries if name_key(each.name) not in taken), *self._added])

    def _scan(self) -> dict[str, tuple[Listed, Entry | str]]:
        assert self.pool.machine
        problems: list[str] = []
        models, examined = list_models(self.config, problems), {}
        for model in models:
            before = self._examined.get(model.name)
            # One that failed may have needed a base or a draft that has come since.
            known = before and before[0] == model and (isinstance(before[1], Entry) or models == self.listing)
            entry = before[1] if before and known else examine(model, self.config, self.pool.machine)
            examined[model.name] = model, entry
            if isinstance(entry, str) and table_of(self.config.models, model.name):
                problems.append(f"{model.name} cannot be run: {entry}")
        names = {name_key(each.name) for each in models}
        unused = (name for name in self.config.models if name_key(name) not in names)
        problems += (f"the settings for {name!r} are unused: `stoker list` has no such name" for name in unused)
        for problem in sorted(set(problems) - self._reported):
            logger.warning("%s", problem)
        self._reported = set(problems)
        return examined

    def _open(self, model: str, machine: Hardware) -> Entry:
        config = self.config.for_model(*split_name(model), offline=True)
        entry = _planned(config, machine, self.config.memory_budget)
        if entry.misfit:
            raise ConfigError(entry.misfit)
        return replace(entry, keep_alive=-1) if config.keep_alive is None else entry
