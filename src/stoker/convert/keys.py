"""The GGUF keys that describe a file, its tokenizer and its sampling defaults."""

from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, LlamaFileType

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import File
from stoker.checkpoint.formats import Format
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.metadata import Array, Metadata
from stoker.checkpoint.gguf.model import SAMPLING_KEYS
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.convert.container import Keys
from stoker.convert.vocabulary import tokenizer_keys

_FILE_TYPES = {"Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def general_keys(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int, prefix: str, target: Format) -> Keys:
    keys: Keys = {"general.architecture": prefix, "general.name": Path(checkpoint.name).name.removesuffix(".gguf")}
    if checkpoint.path.is_dir():
        keys |= tokenizer_keys(tokenizer, vocab_size)
    else:
        keys |= _copied_keys(read_header(File(checkpoint.path)).metadata)
    for name, value in checkpoint.generation.items():
        keys[SAMPLING_KEYS[name]] = np.int32(min(value, vocab_size)) if name == "top_k" else float(value)
    return keys | {
        "general.file_type": int(LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(target.name, target.name)}"]),
        "general.quantization_version": GGML_QUANT_VERSION,
    }


def _copied_keys(metadata: Metadata) -> Keys:
    keys: Keys = {}
    for key, value in metadata.values.items():
        if key.startswith(("general.", "tokenizer.")) and key != "general.alignment":
            if isinstance(value, Array):
                value = metadata.numbers(key, value.count) if value.dtype else metadata.strings(key)
            keys[key] = value
    return keys
