"""A model as it is stored, in the same terms whatever its container."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stoker.checkpoint.declared_decisions import DeclaredDecisions
from stoker.checkpoint.files import model_error
from stoker.checkpoint.preset import Preset
from stoker.checkpoint.sentence import Embedding
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.checkpoint.weight import Weight

VISION = re.compile(
    r"^(model\.)?(visual|vision_tower|vision_model|multi_modal_projector|connector|embed_vision|vision_embedder|vision_adapter|vision_projection)\."
)
MTP = re.compile(r"^(model\.)?mtp\.")  # heads that draft further tokens
OTHER_MODELS = re.compile(rf"{VISION.pattern}|{MTP.pattern}|^(model\.)?(audio_tower|embed_audio|audio)\.")
_OF_DRAFTERS = ("pre_projection.weight", "hidden_norm.weight", "encoder.output_norm_enc.weight")
_IS_VALID: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: 0 <= value < math.inf,
    "top_k": lambda value: isinstance(value, int) and value >= -1,
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "repetition_penalty": lambda value: 0 < value < math.inf,
}

_HARMLESS = re.compile(
    r"_.*|.*_version|.*_token_id|do_sample|output_.*|return_dict.*|use_cache|cache_.*|compile_config|disable_compile"
    r"|max_length|max_new_tokens"  # a reply's length is the request's to choose
    r"|suppress_tokens|bad_words_ids"  # the tokenizer carries these, as it does the EOS
)

_OFF_AT_ONE = re.compile(
    r"num_beams|num_beam_groups|num_return_sequences|typical_p|(length|encoder_repetition)_penalty"
)


def ignored_settings(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of generation_config.json that are switched on, and neither applied nor harmless."""
    others = (key for key in settings if key not in _IS_VALID and not _HARMLESS.fullmatch(key))
    return tuple(key for key in others if settings[key] and not (settings[key] == 1 and _OFF_AT_ONE.fullmatch(key)))


@dataclass(frozen=True)
class Checkpoint:
    """`config` and `weights` use Hugging Face's keys, tensor names and row order, even for a GGUF file.

    `generation` holds only the sampling defaults that the model sets. `load_tokenizer` may run on any thread.
    """

    name: str
    path: Path  # the folder, or the first GGUF file
    config: Mapping[str, Any]
    weights: Mapping[str, Weight]
    generation: Mapping[str, Any]
    load_tokenizer: Callable[[], Tokenizer]
    generates: bool = True  # or it was saved without the output head that its config speaks of
    text_tokens: int | None = None  # the longest text to embed or score, if the folder declares that
    preset: Preset | None = None  # what a store or the settings add
    decisions: str | None = None  # the text of a decisions.json that a GGUF file carries
    question_heads: str | None = None  # and that of a question_heads.json
    trained_on: str | None = None  # and that of a trained_on.json
    declared_decisions: DeclaredDecisions | None = None  # how llama-server would ask a GGUF file
    embedding: Embedding | None = None  # what a GGUF file declares about its vectors
    ignored_keys: tuple[str, ...] = ()  # of a GGUF file or a generation config, which may have been meant to matter
    projector: Path | None = None  # the file that holds a GGUF model's vision tower
    drafter: "Checkpoint | str | None" = None  # the side file beside a GGUF model, or why it cannot be opened

    @property
    def only_drafts(self) -> bool:
        """Whether it holds a drafter for another model, and no model of its own."""
        first = {name for name in self.weights if ".layers.0." in f".{name}"}
        return any(name in self.weights for name in _OF_DRAFTERS) or (
            bool(first) and all(map(OTHER_MODELS.match, first))
        )

    @property
    def has_tower(self) -> bool:
        return self.projector is not None or self.config.get("vision_config") is not None

    def with_preset(self, preset: Preset) -> "Checkpoint":
        generation = {**self.generation, **sampling_defaults(preset.params, self.name)}
        return replace(self, generation=generation, preset=self.preset.under(preset) if self.preset else preset)

    @property
    def parameters(self) -> int:
        """Of the text model, with its norms and biases. A tied head counts once, even if it is stored too."""
        own = {name: weight for name, weight in self.weights.items() if not OTHER_MODELS.match(name)}
        configs = self.config, self.config.get("text_config") or {}
        if any(each.get("tie_word_embeddings") for each in configs) and any("embed_tokens" in name for name in own):
            own = {name: weight for name, weight in own.items() if not name.endswith("lm_head.weight")}
        return sum(math.prod(weight.shape) for weight in own.values())


@dataclass(frozen=True)
class StoredTower:
    """A vision tower in Hugging Face's terms. `config` is the whole model's, and `processor` its image processor's."""

    config: Mapping[str, Any]
    processor: Mapping[str, Any]
    weights: Mapping[str, Weight]


def sampling_defaults(settings: Mapping[str, Any], source: object) -> dict[str, Any]:
    """`settings` is in the terms of generation_config.json."""
    defaults = {key: settings[key] for key in _IS_VALID if settings.get(key) is not None}
    for key, value in defaults.items():
        if type(value) not in (int, float) or not _IS_VALID[key](value):
            raise model_error(source, f"{value!r} is not a valid {key}")
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def nearest_known(architecture: str, known: Iterable[str]) -> str:
    """The end of the error for an architecture that stoker lacks."""
    nearest = difflib.get_close_matches(architecture[:80], list(known), n=3, cutoff=0)
    return f"the nearest names that stoker runs are {', '.join(nearest)}, and docs/models.md lists them all"
