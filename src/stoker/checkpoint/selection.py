"""Which of the files in a folder or a repository make up the model. Names are relative, with `/`."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath

from stoker.checkpoint.files import model_error, read_json
from stoker.checkpoint.sentence import SENTENCE_FILES, module_files
from stoker.config.schema import human

CONFIG = "config.json"
SHARD_INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
DECISION_SETTINGS = "decisions.json"
POINTER_HEAD = "head.pt"
QUESTION_HEADS = "question_heads.json"
TRAINED_ON = "trained_on.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
SIDE_FILES = (
    DECISION_SETTINGS,
    POINTER_HEAD,
    QUESTION_HEADS,
    TRAINED_ON,
    CONFIG,
    MODELOPT_CONFIG,
    SHARD_INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
    *SENTENCE_FILES,
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    "preprocessor_config.json",
    "processor_config.json",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (
    *(ADAPTER_CONFIG, ADAPTER_WEIGHTS, DECISION_SETTINGS, POINTER_HEAD, TRAINED_ON),
    *("tokenizer_config.json", "chat_template.jinja", "chat_template.json", TOOL_TEMPLATE),
)

_SPLIT = re.compile(r"(?P<stem>.*)-(?P<part>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)
_TAG = re.compile(
    r"(?<![a-z0-9])(ud-|i1-)?(?P<type>[it]?q\d(_[a-z0-9]{1,3})*|(bf|fp?)(16|32)|(mx|nv)fp4(_moe)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_FILLER = {"mmproj", "model", "ggml", "gguf", "imat"}
_PROJECTOR_TYPES = ("F16", "BF16", "F32", "Q8_0")
_DRAFTER_TYPES = ("Q4_K_M", "Q4_0", "Q8_0", "")  # each guess reads all of it, and a poor one costs only time
_SIDE_DRAFTER = re.compile(r"mtp[-_.].*\.gguf", re.IGNORECASE)
_NEVER_A_MODEL = re.compile(r"^\.|mmproj|^imatrix|imatrix\.gguf$|^(mtp|dflash|dspark|eagle3)[-_.]")
# A whole model that has its MTP head often says so in capitals, before its tag.
_MAYBE_A_DRAFTER = re.compile(r"(?i:\b(dflash|dspark|eagle3|draft|assistant)\b|(^|/)mtp/)|\bmtp\b|\bMTP$")

_FINE = ("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_XL", "Q5_K_S")
_FOUR_BITS = ("Q4_K_M", "Q4_K_XL", "Q4_K_S", "MXFP4", "MXFP4_MOE", "IQ4_XS", "IQ4_NL", "Q4_0")
_COARSE = ("Q3_K_XL", "Q3_K_L", "Q3_K_M", "IQ3_M", "Q3_K_S", "IQ3_XS", "IQ3_XXS", "Q2_K_XL", "Q2_K", "IQ2_M")
_FITS = 0.7  # the rest is for the KV cache and other programs
# Best first, with the share of memory that each may take. More than four bits gain little and slow decoding down.
_PREFERENCES = (*((each, 0.25) for each in _FINE), *((each, _FITS) for each in (*_FOUR_BITS, *_FINE[::-1], *_COARSE)))

Chooser = Callable[[list[str]], str | None]
"""Picks one of several GGUF models when no tag was given."""


def list_folder(folder: Path) -> list[str]:
    """Two levels are enough: repositories keep split quantisations one folder down."""
    paths = [*folder.glob("*"), *folder.glob("*/*.[gG][gG][uU][fF]")]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def gguf_parts(name: str) -> list[str]:
    """Every part of a split file, from the name of any one."""
    split = _SPLIT.fullmatch(name)
    if not split or not 1 <= int(split["part"]) <= int(split["count"]):
        return [name]
    stem, count, suffix = split.group("stem", "count", "suffix")
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)]


def choose_gguf(
    names: Collection[str], quant: str | None, source: object, untagged: Chooser = lambda _: None
) -> str | None:
    """The first part of the GGUF model that is meant, or None if the safetensors are."""
    files = sorted({gguf_parts(name)[0] for name in names if _is_gguf_model(name)})
    if quant is None and (not files or (CONFIG in names and _safetensors(names))):
        return None
    if not files:
        raise model_error(source, f"has no GGUF files to choose {quant} from")
    if quant and (named := gguf_parts(quant)[0]) in files:
        return named
    # Some publishers offer the same file both whole and split.
    files = sorted({_stem(name): name for name in sorted(files, key=len, reverse=True)}.values())
    models = _without_drafters(files)
    matches = models if quant is None else _named(files, quant) or _tagged(models, quant)
    if len(matches) == 1:
        return matches[0]
    if not matches:
        raise model_error(source, f"has no GGUF file for {quant}; it has {', '.join(map(_stem, models))}")
    if quant is None and (chosen := untagged(models)):
        return chosen
    listed = ", ".join(map(_stem, matches))
    raise model_error(source, f"has several GGUF files; choose with MODEL:QUANT or MODEL:FILE among {listed}")


def gguf_tags(names: Collection[str]) -> dict[str, str]:
    """The first part of each whole GGUF model, by a tag for which `choose_gguf` gives it: its type, or its name."""
    files = sorted({gguf_parts(name)[0] for name in names if _is_gguf_model(name)})
    whole = (name for name in _without_drafters(files) if set(gguf_parts(name)) <= set(names))
    return {_type(name) if _tagged(files, _type(name) or "/") == [name] else _stem(name): name for name in whole}


def best_fitting(
    sizes: Mapping[str, int], memory: int, source: object, resident_share: Callable[[], float] = lambda: 1.0
) -> str | None:
    """The best usual quantisation for that much memory, or None if these are not quantisations of one model.

    Only the `resident_share` of a file takes memory.
    Each file is ranked on its own, so a cache that holds the winner gives the same answer as the whole repository.
    """
    usual = [name for name in sizes if _type(name) in dict(_PREFERENCES)]
    if len({_words(name) for name in usual or sizes}) != 1:
        return None
    resident = resident_share()
    for kind, share in _PREFERENCES:
        if fitting := [name for name in usual if _type(name) == kind and resident * sizes[name] <= share * memory]:
            return min(fitting, key=lambda name: (len(name), name))
    size, smallest = min((size, name) for name, size in sizes.items())
    if resident * size > _FITS * memory:
        cause = f"has no GGUF file that fits in {_FITS:.0%} of this machine's {human(memory)} of memory"
        raise model_error(source, f"{cause}; to try the smallest, of {human(size)}, add :{_stem(smallest)}")
    return smallest


def projector_for(names: Collection[str], chosen: str) -> str | None:
    """The vision projector (mmproj) of the GGUF model `chosen`, from its folder or one above.

    A folder may hold unrelated models. So a projector must be named after this one, or else name none and lie among
    quantisations of this one alone.
    """
    words = _words(chosen)

    def belongs(name: str) -> bool:
        folder = PurePosixPath(name).parent
        if folder not in PurePosixPath(chosen).parents:
            return False
        if _named_after(name, chosen):
            return True
        if own := _words(name):
            return own <= words
        others = (_words(each) for each in names if _is_gguf_model(each) and folder in PurePosixPath(each).parents)
        return all(other <= words or words <= other for other in others)

    def preference(name: str) -> tuple[object, ...]:
        kind = (*_PROJECTOR_TYPES, _type(name)).index(_type(name))
        return not _named_after(name, chosen), -len(_words(name)), -name.count("/"), kind, name

    return min((name for name in names if _is_projector(name) and belongs(name)), key=preference, default=None)


def drafter_for(names: Collection[str], chosen: str) -> str | None:
    """The side file with the drafter of the GGUF model `chosen`: the smallest usual one that is named after it."""
    words, above = _words(chosen), PurePosixPath(chosen).parents

    def belongs(name: str) -> bool:
        path = PurePosixPath(name)
        folder = path.parent.parent if path.parent.name.lower() == "mtp" else path.parent
        return folder in above and bool(own := _words(name) - {"mtp"}) and own <= words

    def preference(name: str) -> tuple[object, ...]:
        return -len(_words(name)), (*_DRAFTER_TYPES, _type(name)).index(_type(name)), name

    sides = (name for name in names if _SIDE_DRAFTER.fullmatch(PurePosixPath(name).name) and name != chosen)
    return min(filter(belongs, sides), key=preference, default=None) if _is_gguf_model(chosen) else None


def is_adapter(names: Collection[str]) -> bool:
    """A merged model may have been saved beside its adapter, and then it is the one meant."""
    return ADAPTER_CONFIG in names and not (CONFIG in names and (_safetensors(names) or SHARD_INDEX in names))


def require_adapter(names: Collection[str], source: object) -> None:
    if ADAPTER_CONFIG not in names:
        raise model_error(source, f"is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    if ADAPTER_WEIGHTS not in names:
        pickled = "; the pickled adapter_model.bin is not supported" if "adapter_model.bin" in names else ""
        raise model_error(source, f"has no {ADAPTER_WEIGHTS}{pickled}")


def require_safetensors_model(names: Collection[str], source: object) -> None:
    if is_adapter(names):
        raise model_error(source, "holds an adapter, not a whole model; PEFT's merge_and_unload() makes one")
    if not _safetensors(names) and SHARD_INDEX not in names:
        if any(name.endswith((".bin", ".pt", ".pth")) and name != "training_args.bin" for name in names):
            raise model_error(source, "has only PyTorch (.bin, .pt) weights; convert them to safetensors or GGUF")
        raise model_error(source, "has no model weights (model.safetensors, its shards, or a GGUF file)")
    if CONFIG not in names:
        raise model_error(source, f"has no {CONFIG}")


def choose_shards(names: Collection[str], folder: Path) -> dict[str, set[str]]:
    """Each safetensors file, with the tensors that the index in `folder` promises it holds."""
    if "model.safetensors" in names:  # as in transformers, it wins over an index left by an earlier save
        return {"model.safetensors": set()}
    if SHARD_INDEX not in names:
        return {name: set() for name in _safetensors(names)}
    index = folder / SHARD_INDEX
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise model_error(index, "has no weight_map")
    shards: dict[str, set[str]] = {}
    for tensor, shard in weight_map.items():
        if not isinstance(shard, str) or shard not in names:  # this also keeps reads inside the folder
            raise model_error(index, f"names the shard {shard}, which is missing")
        shards.setdefault(shard, set()).add(tensor)
    return dict(sorted(shards.items()))


def own_projector(model: Path) -> Path:
    """Where a projector that is made for this GGUF file goes."""
    return model.with_name(f"mmproj-{_stem(model.name)}.gguf")


def find_projector(model: Path) -> Path | None:
    """That of a GGUF file on disk: beside it or, if its folder is named after a quantisation, in the one above."""
    if os.path.isfile(own := own_projector(model)):
        return own
    if not _is_gguf_model(model.name):
        return None
    folder = model.absolute().parent
    root = folder.parent if _type(folder.name) else folder
    if not any(_is_projector(path.name) for each in {root, folder} for path in each.glob("*")):
        return None  # without a look into every folder below
    name = projector_for(list_folder(root), model.absolute().relative_to(root).as_posix())
    return root / name if name else None


def find_drafter(model: Path) -> Path | None:
    """That of a GGUF file on disk, from where its projector would be, or from a folder `MTP` there."""
    folder = model.absolute().parent
    root = folder.parent if _type(folder.name) else folder
    found = (path for each in {root, folder, root / "MTP"} for path in each.glob("[mM][tT][pP]*"))
    name = drafter_for(
        [path.relative_to(root).as_posix() for path in found], model.absolute().relative_to(root).as_posix()
    )
    return root / name if name else None


def files_of(path: Path) -> dict[str, Path]:
    """What loading reads, by name. A training run's folder also holds optimiser state and earlier checkpoints."""
    if not path.is_dir():
        files = *(path.with_name(name) for name in gguf_parts(path.name)), find_projector(path)
        return {file.name: file for file in files if file}
    names = list_folder(path)
    if is_adapter(names):
        require_adapter(names, str(path))
        wanted = [*ADAPTER_FILES]
    else:
        require_safetensors_model(names, str(path))
        wanted = [*SIDE_FILES, *choose_shards(names, path), *module_files(path)]
    return {name: path / name for name in wanted if (path / name).exists()}


def _safetensors(names: Collection[str]) -> list[str]:
    own = (name for name in names if "/" not in name and not name.startswith((".", "consolidated", "adapter_")))
    return sorted(name for name in own if name.endswith(".safetensors"))


def _is_gguf_model(name: str) -> bool:
    base = PurePosixPath(name).name.lower()
    return base.endswith(".gguf") and not _NEVER_A_MODEL.search(base)


def _without_drafters(files: list[str]) -> list[str]:
    """A name that only hints at a drafter counts as one beside the model that it would draft for."""
    plain = {name: _words(name) for name in files if not _MAYBE_A_DRAFTER.search(_stem(name))}
    return [name for name in files if name in plain or not any(words <= _words(name) for words in plain.values())]


def _is_projector(name: str) -> bool:
    return bool(re.fullmatch(r"(?!\.).*mmproj.*\.gguf", PurePosixPath(name).name.lower()))


def _named_after(projector: str, model: str) -> bool:
    """Whether its name is the model's with `mmproj` added."""
    rest = re.sub(r"(?i)mmproj[-_.]|[-_.]mmproj$", "", PurePosixPath(_stem(projector)).name, count=1)
    return rest == PurePosixPath(_stem(model)).name


def _type(name: str) -> str:
    """The quantisation that a file's name states, such as Q4_K_M, or else nothing."""
    tags = [tag["type"] for tag in _TAG.finditer(_stem(name))]
    return tags[-1].upper().replace("FP16", "F16").replace("FP32", "F32") if tags else ""


def _words(name: str) -> frozenset[str]:
    """What a file's name says of its model, which is the same for all quantisations of it."""
    untagged = _TAG.sub("", PurePosixPath(_stem(name)).name).lower()
    return frozenset(re.findall(r"(?:[^\W_]|(?<=\d)\.(?=\d))+", untagged)) - _FILLER


def _stem(name: str) -> str:
    split = _SPLIT.fullmatch(name)
    return split["stem"] if split else re.sub(r"(?i)\.gguf$", "", name)


def _named(models: list[str], quant: str) -> list[str]:
    return [name for name in models if _stem(name).lower() == _stem(quant).lower()]


def _tagged(models: list[str], quant: str) -> list[str]:
    # No underscore may follow the tag, or Q4_K would find Q4_K_M.
    tag = rf"{re.escape(_stem(quant))}($|[-./])"
    matches = [name for name in models if re.search(rf"(?i)(^|[-_./]){tag}", _stem(name))]
    return [name for name in matches if not re.search(rf"(?i)\bUD-{tag}", _stem(name))] or matches
