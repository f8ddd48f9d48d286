"""What the routes that list models say of one, whether or not it is loaded."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, fields

import msgspec
import platformdirs

import stoker
from stoker.chat.formats.table import reasoning_format_of, tool_format_of
from stoker.chat.infill import markers_of
from stoker.checkpoint.preset import Preset
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.errors import ConfigError
from stoker.llm.bundle import Bundle
from stoker.models.wrappers import is_classifier
from stoker.system.files import write_bytes


@dataclass(frozen=True, kw_only=True)
class Facts:
    """`weight_format` is the one that most of the weights have in memory. `generation` has the sampling defaults."""

    architecture: str
    container: str  # gguf or safetensors
    modified: float  # Unix time
    weight_format: str
    parameters: int
    weight_bytes: int
    own_context: int
    generation: dict[str, int | float]
    chat_template: str | None
    special_tokens: dict[str, str]
    generates: bool = True
    classifies: bool = False
    reads_images: bool = False
    infills: bool = False
    tool_template: str | None = None
    preset: Preset | None = None

    @property
    def parameters_text(self) -> str:
        return f"{self.parameters / 1e9:.1f}B" if self.parameters >= 1e9 else f"{self.parameters / 1e6:.0f}M"

    @property
    def takes_tools(self) -> bool:
        return any(tool_format_of(each or "") for each in (self.tool_template, self.chat_template))

    @property
    def reasons(self) -> bool:
        return reasoning_format_of(self.chat_template or "") is not None


def remembered_facts(bundle: Bundle) -> Facts:
    """From the user's cache, since reading a large tokenizer takes a second, and a library has many."""
    key = stoker.__version__, [each.name for each in fields(Facts)], bundle.identity.stamp, bundle.checkpoint.preset
    name = hashlib.sha256(repr((*key, bundle.config)).encode()).hexdigest()
    note = platformdirs.user_cache_path("stoker") / "facts" / name
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(note.read_bytes(), type=Facts)
    facts = facts_of(bundle)
    with suppress(OSError, ConfigError):  # it is only slower without
        note.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(note, msgspec.json.encode(facts))
    return facts


def facts_of(bundle: Bundle, tokenizer: Tokenizer | None = None) -> Facts:
    """A `tokenizer` that is at hand saves reading it again."""
    checkpoint, program, tokenizer = bundle.checkpoint, bundle.sized, tokenizer or bundle.tokenizer
    sizes = program.weight_bytes()
    del sizes["adapters"]
    template, tool_template = bundle.templates(bundle.config.name)
    return Facts(
        architecture=checkpoint.config["model_type"],
        container="safetensors" if checkpoint.path.is_dir() else "gguf",
        modified=checkpoint.path.stat().st_mtime,
        weight_format=sizes.most_common(1)[0][0],
        parameters=checkpoint.parameters,
        weight_bytes=sizes.total(),
        own_context=program.context,
        generation=dict(checkpoint.generation),
        chat_template=template or tokenizer.chat_template,
        tool_template=tool_template if template else tool_template or tokenizer.tool_template,
        preset=checkpoint.preset,
        special_tokens=dict(tokenizer.special_tokens),
        generates=bool(program.head),
        infills=markers_of(tokenizer) is not None,
        classifies=is_classifier(checkpoint.config),
        reads_images=not isinstance(bundle.tower, str),
    )
