"""A model as it is stored, in the same terms whatever its container."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.checkpoint.sentence import Embedding
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.checkpoint.weight import Weight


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
    decisions: str | None = None  # the text of a decisions.json that a GGUF file carries
    embedding: Embedding | None = None  # what a GGUF file declares about its vectors
    ignored_keys: tuple[str, ...] = ()  # of a GGUF file or a generation config, which may have been meant to matter
