"""Which of the files in a folder or a repository make up the model. Names are relative, with `/`."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from stoker.checkpoint.files import model_error, read_json
from stoker.checkpoint.sentence import SENTENCE_FILES

CONFIG = "config.json"
SHARD_INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
DECISION_SETTINGS = "decisions.json"
POINTER_HEAD = "head.pt"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
SIDE_FILES = (
    DECISION_SETTINGS,
    POINTER_HEAD,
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
    *(ADAPTER_CONFIG, ADAPTER_WEIGHTS, DECISION_SETTINGS, POINTER_HEAD),
    *("tokenizer_config.json", "chat_template.jinja", "chat_template.json", TOOL_TEMPLATE),
)

_SPLIT = re.compile(r"(?P<stem>.*)-(?P<part>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)
_TAG = re.compile(
    r"(?<![a-z0-9])(ud-|i1-)?(?P<type>[it]?q\d(_[a-z0-9]{1,3})*|(bf|fp?)(16|32)|(mx|nv)fp4(_moe)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_PROJECTOR_TYPES = ("F16", "BF16", "F32", "Q8_0")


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


def choose_gguf(names: Collection[str], quant: str | None, source: object) -> str | None:
    """The first part of the GGUF model that is meant, or None if the safetensors are."""
    models = sorted({gguf_parts(name)[0] for name in names if _is_gguf_model(name)})
    if quant is None and (not models or (CONFIG in names and _safetensors(names))):
        return None
    if not models:
        raise model_error(source, f"has no GGUF files to choose {quant} from")
    matches = models if quant is None else _matching(models, quant)
    if len(matches) == 1:
        return matches[0]
    if not matches:
        raise model_error(source, f"has no GGUF file for {quant}; it has {', '.join(map(_stem, models))}")
    listed = ", ".join(map(_stem, matches))
    raise model_error(source, f"has several GGUF files; choose with MODEL:QUANT or MODEL:FILE among {listed}")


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


def files_of(path: Path) -> dict[str, Path]:
    """What loading reads, by name. A training run's folder also holds optimiser state and earlier checkpoints."""
    if not path.is_dir():
        return {name: path.with_name(name) for name in gguf_parts(path.name)}
    names = list_folder(path)
    if is_adapter(names):
        require_adapter(names, str(path))
        wanted = [*ADAPTER_FILES]
    else:
        require_safetensors_model(names, str(path))
        wanted = [*SIDE_FILES, *choose_shards(names, path)]
    return {name: path / name for name in wanted if (path / name).exists()}


def _safetensors(names: Collection[str]) -> list[str]:
    own = (name for name in names if "/" not in name and not name.startswith((".", "consolidated", "adapter_")))
    return sorted(name for name in own if name.endswith(".safetensors"))


def _is_gguf_model(name: str) -> bool:
    base = PurePosixPath(name).name.lower()
    return base.endswith(".gguf") and not re.search(r"^\.|mmproj|^imatrix|imatrix\.gguf$", base)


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
    return frozenset(re.findall(r"(?:[^\W_]|(?<=\d)\.(?=\d))+", untagged)) - {"mmproj", "model", "ggml", "gguf"}


def _stem(name: str) -> str:
    split = _SPLIT.fullmatch(name)
    return split["stem"] if split else re.sub(r"(?i)\.gguf$", "", name)


def _matching(models: list[str], quant: str) -> list[str]:
    wanted = _stem(quant).lower()
    # No underscore may follow the tag, or Q4_K would find Q4_K_M.
    tag = re.compile(rf"(^|[-_./]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
    return [name for name in models if _stem(name).lower() == wanted] or [
        name for name in models if tag.search(_stem(name))
    ]
