"""The GGUF keys that describe a file, its tokenizer, and its defaults for sampling, embeddings and decisions."""

from pathlib import Path

import msgspec
import numpy as np
from gguf import GGML_QUANT_VERSION, LlamaFileType

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.decision_settings import parse_decision_settings
from stoker.checkpoint.files import File
from stoker.checkpoint.formats import Format
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.metadata import Array, Metadata
from stoker.checkpoint.gguf.model import DECISIONS_KEY, EMBEDDING_KEY, POOLING_TYPES, SAMPLING_KEYS
from stoker.checkpoint.gguf.tokenizer import EXTRAS_KEY
from stoker.checkpoint.selection import DECISION_SETTINGS
from stoker.checkpoint.sentence import Embedding, is_sentence_folder, read_pipeline, read_wording
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.errors import ModelError
from stoker.system.textfile import read_text
from stoker.tools.quantize.container import Keys
from stoker.tools.quantize.vocabulary import tokenizer_keys

SERVE_INSTEAD = "serve the folder with --quant instead"
_FILE_TYPES = {"Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def general_keys(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int, prefix: str, target: Format) -> Keys:
    keys: Keys = {"general.architecture": prefix, "general.name": Path(checkpoint.name).name.removesuffix(".gguf")}
    if checkpoint.path.is_dir():
        keys |= tokenizer_keys(tokenizer, vocab_size)
        if (decisions := checkpoint.path / DECISION_SETTINGS).exists():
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


def embedding_keys(checkpoint: Checkpoint, prefix: str) -> Keys:
    embedding = _declared_embedding(checkpoint) if is_sentence_folder(checkpoint.path) else checkpoint.embedding
    if embedding is None:
        return {}
    number = {pooling: number for number, pooling in POOLING_TYPES.items()}[embedding.pooling]
    return {f"{prefix}.pooling_type": number, EMBEDDING_KEY: msgspec.json.encode(embedding).decode()}


def _declared_embedding(checkpoint: Checkpoint) -> Embedding:
    pipeline, wording = read_pipeline(checkpoint.path), read_wording(checkpoint.path)
    if any(stage.weights is not None for stage in pipeline.stages):
        raise ModelError(f"GGUF cannot hold the Dense module after its pooling; {SERVE_INSTEAD}")
    if len(pipeline.pooling) > 1 or pipeline.pooling[0] not in POOLING_TYPES.values():
        raise ModelError(f"GGUF has no way to state its pooling, {' and '.join(pipeline.pooling)}; {SERVE_INSTEAD}")
    return Embedding(pipeline.pooling[0], pipeline.pools_prompt, bool(pipeline.stages), wording, checkpoint.text_tokens)


def _copied_keys(metadata: Metadata) -> Keys:
    keys: Keys = {}
    for key, value in metadata.values.items():
        if key.startswith(("general.", "tokenizer.", DECISIONS_KEY, EXTRAS_KEY)) and key != "general.alignment":
            if isinstance(value, Array):
                value = metadata.numbers(key, value.count) if value.dtype else metadata.strings(key)
            keys[key] = value
    return keys
