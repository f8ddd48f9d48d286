"""Small models, written by the `gguf` and `safetensors` libraries."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from stoker.checkpoint.files import File
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.tokenizer import load_gguf_tokenizer
from stoker.errors import ModelError

VOCAB_VECTORS = Path(__file__).parents[2].parent / "shared" / "data" / "vocab"
BYTE_TOKENS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
TOKENS = ["<s>", "</s>", "<|eot_id|>", "<think>", "[PAD4]", *BYTE_TOKENS, "ab", "abc", "12", "123"]

SETTINGS = {
    "block_count": 1,
    "context_length": 128,
    "embedding_length": 32,
    "feed_forward_length": 64,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3, 3, 3, 4, 5] + [1] * (len(TOKENS) - 5),
    "tokenizer.ggml.merges": ["a b", "1 2", "12 3"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 1,
}


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def write_gguf(path, *, architecture="llama", settings=None, keys=None, tensors=None, split=0):
    """The arguments amend a small valid model; None removes an entry. A tensor may be (bytes, type)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    prefixed = {f"{architecture}.{key}": value for key, value in (SETTINGS | (settings or {})).items()}
    for key, value in (prefixed | TOKENIZER | (keys or {})).items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    base = {"token_embd.weight": floats(8, 32), "blk.0.attn_k.weight": floats(16, 32), "output_norm.weight": floats(32)}
    for name, tensor in (base | (tensors or {})).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def byte_level_backend():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(BYTE_TOKENS)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|im_end|>"])  # 256, 257, 258
    return backend


def write_json(path, value):
    path.write_text(json.dumps(value))


def write_folder(folder, *, sharded=False, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", {"model_type": "llama"} | (config or {}))
    byte_level_backend().save(str(folder / "tokenizer.json"))
    tensors = {"a": floats(4, 8), "b": floats(8)}
    if not sharded:
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
        return folder
    weight_map = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for name, shard in weight_map.items():
        safetensors.numpy.save_file({name: tensors[name]}, folder / shard)
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    return folder


def refusal(action, *args, **options):
    """The message of the ModelError that `action` must raise, which must be one line."""
    with pytest.raises(ModelError) as caught:
        action(*args, **options)
    assert str(caught.value).isprintable()
    return str(caught.value)


def vocab_vectors(name):
    """The tokenizer in one of llama.cpp's vocabulary files, and its (text, ids) pairs."""
    path = VOCAB_VECTORS / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip(f"the tokenizer vectors are not at {VOCAB_VECTORS}")
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    ids = [[int(word) for word in line.split()] for line in Path(f"{path}.out").read_text().splitlines()]
    return load_gguf_tokenizer(read_header(File(path)).metadata), list(zip(texts, ids, strict=True))
