"""The GGUF keys that describe a file, its tokenizer, and its defaults for sampling and decisions."""

from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, LlamaFileType

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.decision_settings import parse_decision_settings
from stoker.checkpoint.files import File
from stoker.checkpoint.formats import Format
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.metadata import Array, Metadata
from stoker.checkpoint.gguf.model import DECISIONS_KEY, SAMPLING_KEYS
from stoker.checkpoint.selection import DECISION_SETTINGS, POINTER_HEAD
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.convert.container import Keys
from stoker.convert.vocabulary import tokenizer_keys
from stoker.textfile import read_text

_FILE_TYPES = {"Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def general_keys(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int, prefix: str, target: Format) -> Keys:
    keys: Keys = {"general.architecture": prefix, "general.name": Path(checkpoint.name).name.removesuffix(".gguf")}
    if checkpoint.path.is_dir():
        keys |= tokenizer_keys(tokenizer, vocab_size)
        # Temperatures that were fitted to a pointer head do not suit the labels.
        if (decisions := checkpoint.path / DECISION_SETTINGS).exists() and not has_pointer_head(checkpoint):
            parse_decision_settings(text := read_text(decisions), decisions)
            keys[DECISIONS_KEY] = text
    else:
        keys |= _copied_keys(read_header(File(checkpoint.path)).metadata)
    for name, value in checkpoint.generation.items():
        keys[SAMPLING_KEYS[name]] = np.int32(min(value, vocab_size)) if name == "top_k" else float(value)
    return keys | {
        "general.file_type": int(LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(target.name, target.name)}"]),
        "general.quantization_version": GGML_QUANT_VERSION,
    }


def has_pointer_head(checkpoint: Checkpoint) -> bool:
    return (checkpoint.path / POINTER_HEAD).exists()


def _copied_keys(metadata: Metadata) -> Keys:
    keys: Keys = {}
    for key, value in metadata.values.items():
        if key.startswith(("general.", "tokenizer.", DECISIONS_KEY)) and key != "general.alignment":
            if isinstance(value, Array):
                value = metadata.numbers(key, value.count) if value.dtype else metadata.strings(key)
            keys[key] = value
    return keys
