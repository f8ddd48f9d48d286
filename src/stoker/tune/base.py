"""The model that is tuned, as the engine sees it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from stoker.chat.template import ChatTemplate, read_template
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import model_error
from stoker.checkpoint.formats import FLOAT_FORMATS
from stoker.checkpoint.open import open_model_or_adapter
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.graph.program import Program
from stoker.llm.bundle import require_head
from stoker.models import corrections, state_scale, text_model, trace


@dataclass(frozen=True)
class Base:
    """`name` and `revision` find the same weights from any working directory, and on any later day."""

    name: str
    revision: str | None
    folder: Path
    settings: dict[str, Any]
    tokenizer: Tokenizer
    template: ChatTemplate
    corrections: dict[str, Any]  # of its config
    program: Program
    logit_scale: float

    @classmethod
    def open(cls, config: Config) -> Self:
        template = read_template(Path(config.chat_template)) if config.chat_template else None
        checkpoint, adapter = open_model_or_adapter(
            config.model, revision=config.revision, token=config.hf_token, offline=config.offline
        )
        if adapter:
            raise model_error(config.model, "is an adapter; fold it in with `stoker merge`, and tune the result")
        require_float_folder(checkpoint)
        program = trace(checkpoint, config.max_model_len)
        require_head(checkpoint, program)  # what cannot be served is refused now, not after training
        folder, tokenizer = checkpoint.path, checkpoint.load_tokenizer()
        local = os.path.exists(os.path.expanduser(config.model))
        name, revision = (os.path.abspath(folder), None) if local else (config.model.partition("@")[0], folder.name)
        settings = dict(text_model(checkpoint).config)
        chat, scale = ChatTemplate.of(tokenizer, template), 1 / state_scale(checkpoint)
        return cls(name, revision, folder, settings, tokenizer, chat, corrections(checkpoint), program, scale)


def require_float_folder(checkpoint: Checkpoint) -> None:
    plain = *FLOAT_FORMATS, "I64"  # as the constants of a hash are
    if not checkpoint.path.is_dir() or any(each.format.name not in plain for each in checkpoint.weights.values()):
        raise model_error(checkpoint.name, "is quantised or a GGUF file; this needs the model's float safetensors")
