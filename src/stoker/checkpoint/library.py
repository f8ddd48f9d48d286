"""The library: the models in the hub's cache and in other programs' stores, and those that were made from them."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from stoker.checkpoint import selection
from stoker.checkpoint.gguf.residence import resident_share
from stoker.checkpoint.hub_name import parse_hub_name
from stoker.checkpoint.leases import InUseError, lease
from stoker.checkpoint.recipes import Recipe, list_recipes, recipe_path
from stoker.checkpoint.stores import lm_studio, ollama
from stoker.checkpoint.stores.catalog import list_stores
from stoker.checkpoint.stores.listing import StoredModel
from stoker.checkpoint.stores.manifest import read_manifest
from stoker.config.server import name_key
from stoker.errors import ModelError
from stoker.system.files import writing
from stoker.system.resources import memory_limit


@dataclass(frozen=True)
class Listed:
    """A model of the library. It differs from its earlier listing if its files have changed.

    `source` opens it with no download. Those that are one repository's GGUF files have it as their `repository`.
    """

    name: str
    store: Literal["hub", "made", "Ollama", "LM Studio", "settings"]
    source: str
    size: int = 0  # of its weights on disk
    modified: float = 0.0
    repository: str | None = None
    file: str | None = None  # in its repository
    recipe: Recipe | None = None

    @property
    def removable(self) -> bool:
        return self.store in ("hub", "made")

    @property
    def as_base(self) -> str:
        """How a recipe names it: so that neither a later commit nor another store's model loses or takes it."""
        if self.store == "hub":
            return f"{self.repository}:{self.file}" if self.file else self.name
        return self.source


def list_library(problems: list[str] | None = None) -> list[Listed]:
    """By name. No model is opened. What cannot be read is left out, with a line in `problems`."""
    from stoker.checkpoint.hub import cached_ids  # importing the client takes 0.4 s

    stores, models = list_stores(), list[Listed]()
    places: list[str | StoredModel] = [*cached_ids(), *stores.models]
    for place in places:
        try:
            models += _in_cache(place) if isinstance(place, str) else _in_store(place)
        except OSError as error:
            stores.problems.append(f"{error.filename}: cannot be read: {error.strerror}")
    bases = {each.as_base: each for each in reversed(models)}
    for recipe in list_recipes(stores):
        size = bases[recipe.base].size if recipe.base in bases else 0
        changed = bases[recipe.base].modified if recipe.base in bases else 0
        with suppress(OSError):  # it has just been removed
            changed = max(changed, os.path.getmtime(recipe_path(recipe.name) or ""))
            models.insert(0, Listed(recipe.name, "made", recipe.name, size, changed, recipe=recipe))
    if problems is not None:
        problems += stores.problems
    named: dict[str, Listed] = {}
    for model in models:
        named.setdefault(name_key(model.name), model)
    return [named[key] for key in sorted(named)]


def choose(asked: str, models: Sequence[Listed], *, guess: bool = True) -> Listed | None:
    """The one that a name means. With `guess`, a repository of several GGUF files means the one that fits best."""
    key = name_key(asked)
    for model in models:
        if key == name_key(model.name) or (model.store == "Ollama" and key == name_key(model.source)):
            return model
    repository, tag = key, ""
    if key.startswith(lm_studio.PREFIX):
        folder, _, tag = key.removeprefix(lm_studio.PREFIX).partition(":")
        repository = lm_studio.PREFIX + folder
    elif (hub := parse_hub_name(asked.removesuffix(":latest"))) and len(hub.revisions) < 2:
        repository, tag = _at(hub.id, hub.revision).lower(), hub.quant or ""
    if not tag and (found := next((each for each in models if each.name.lower() == repository), None)):
        return found
    files = {each.file: each for each in models if each.file and (each.repository or "").lower() == repository}

    def best(names: list[str]) -> str | None:
        sizes, resident = (
            {name: files[name].size for name in names},
            partial(resident_share, Path(files[names[0]].source)),
        )
        return selection.best_fitting(sizes, memory_limit(), asked, resident)

    with suppress(ModelError):
        chosen = selection.choose_gguf(files, tag or None, asked, best if guess else lambda _: None)
        return files.get(chosen or "")
    return None


def check_removable(model: Listed, library: Sequence[Listed]) -> None:
    if not model.removable:
        owner = "is named in the settings file" if model.store == "settings" else f"is in {model.store}'s store"
        raise ModelError(f"{model.name} {owner}, which stoker never changes")
    if made := [each.name for each in library if each.recipe and each.recipe.base == model.as_base]:
        raise InUseError(f"{model.name} has the weights of {', '.join(made)}, which must be removed first")


def remove(model: Listed, library: Sequence[Listed]) -> None:
    """From the hub's cache go all its commits, and the repository with its last model. Raises InUseError."""
    check_removable(model, library)
    if path := model.recipe and recipe_path(model.name):
        with writing(path):
            path.unlink(missing_ok=True)
        return
    from huggingface_hub import scan_cache_dir

    from stoker.checkpoint.hub import Repository

    hub = parse_hub_name(model.repository or model.name)
    assert hub
    repository = Repository(hub.id, hub.revision, None)
    others = (each for each in _in_cache(hub.id) if each.as_base != model.as_base and each.source != model.source)
    kept = [Path(each.source) for each in others]
    paths = {folder / (model.file or "") for _, folder in repository.snapshots()}
    going, root = [path for path in paths if path.exists() and path not in kept], repository.root.resolve()
    with lease(going, to_remove=model.name), writing(root):
        doomed = _files_of(going) - _files_of(kept)
        cache = scan_cache_dir(repository.root.parent)  # the client knows which blobs are shared
        files = (file for repo in cache.repos for each in repo.revisions for file in each.files)
        cache.delete_files(*(file for file in files if _located(file.file_path) in doomed)).execute()
        if any(map(os.path.lexists, doomed)):
            raise ModelError(f"{model.name} cannot be removed, since its part of the cache is damaged; delete {root}")
        if not any(each.is_file() for each in (*root.glob("snapshots/**/*"), *root.glob("blobs/*.incomplete"))):
            shutil.rmtree(root)


def _files_of(models: Sequence[Path]) -> set[Path]:
    """A folder's are all but the GGUF files, which are other models."""
    files: list[Path] = []
    for model in models:
        if model.is_dir():
            files += (each for each in model.rglob("*") if not each.is_dir() and each.suffix.lower() != ".gguf")
        else:
            files += filter(None, (*selection.files_of(model).values(), selection.find_drafter(model)))
    return set(map(_located, files))


def _located(link: Path) -> Path:
    return link.parent.resolve() / link.name


def _at(repository: str, revision: str) -> str:
    return repository if revision == "main" else f"{repository}@{revision}"


def _in_cache(repository: str) -> list[Listed]:
    from stoker.checkpoint.hub import Repository

    found: dict[str, Listed] = {}
    for revision, folder in Repository(repository, "main", None).snapshots():
        for model in _in_folder(Listed(_at(repository, revision), "hub", str(folder))):
            clashes = any(each.name == model.name for each in found.values())  # with a file of another commit
            found.setdefault(model.as_base, replace(model, name=model.as_base) if clashes else model)
    return list(found.values())


def _in_store(model: StoredModel) -> Iterator[Listed]:
    if model.program == "LM Studio":
        yield from _in_folder(Listed(model.name, model.program, str(model.path)))
        return
    size = 0
    with suppress(ModelError):  # whoever opens it is told why
        size = read_manifest(model).weights.stat().st_size
    source = ollama.PREFIX + model.name.removeprefix(ollama.PREFIX)
    yield Listed(model.name, model.program, source, size, model.path.stat().st_mtime)


def _in_folder(whole: Listed) -> Iterator[Listed]:
    """Its safetensors model or adapter, and each of its GGUF models, if all their weights are there."""
    folder = Path(whole.source)
    names = [name for name in selection.list_folder(folder) if (folder / name).exists()]

    def sized(model: Listed, files: Sequence[str]) -> Listed:
        states = [(folder / name).stat() for name in files]
        return replace(model, size=sum(each.st_size for each in states), modified=max(each.st_mtime for each in states))

    with suppress(ModelError):
        if selection.is_adapter(names):
            selection.require_adapter(names, folder)
            yield sized(whole, [selection.ADAPTER_WEIGHTS])
        else:
            selection.require_safetensors_model(names, folder)
            yield sized(whole, list(selection.choose_shards(names, folder)))
    for tag, file in selection.gguf_tags(names).items():
        model = replace(whole, name=f"{whole.name}:{tag}", source=str(folder / file), repository=whole.name, file=file)
        sides = selection.projector_for(names, file), selection.drafter_for(names, file)
        yield sized(model, [*selection.gguf_parts(file), *filter(None, sides)])
