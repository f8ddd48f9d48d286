"""A damaged file either opens and reads, or raises a one-line ModelError that names it."""

import random

import numpy as np
import pytest

from stoker.checkpoint.open import open_checkpoint
from stoker.errors import ModelError
from tests.checkpoint.builders import refusal, write_folder, write_gguf

SMALL_VOCABULARY = {
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "<0x63>"],
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 6],
    "tokenizer.ggml.scores": [0.0, 0.0, 0.0, -1.0, -2.0, -3.0, -4.0, 0.0],
    "tokenizer.ggml.merges": ["a b"],
}


@pytest.fixture(params=["gpt2", "llama", "safetensors"])
def target(request, tmp_path):
    """The model's name, the file to damage, and about how much of it is header."""
    if request.param == "safetensors":
        return str(write_folder(tmp_path)), tmp_path / "model.safetensors", 130
    path = write_gguf(
        tmp_path / "m.gguf",
        settings={"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.attn_factor": 1.0},
        keys=SMALL_VOCABULARY | {"tokenizer.ggml.model": request.param, "general.sampling.temp": 0.5},
        tensors={"rope_freqs.weight": np.ones(4, np.float32), "blk.0.attn_k.bias": np.ones(16, np.float32)},
    )
    return str(path), path, path.read_bytes().index(b"attn_k.bias") + 40


def use(model):
    checkpoint = open_checkpoint(model)
    for weight in checkpoint.weights.values():
        assert weight.read(0, weight.rows).nbytes == weight.nbytes
    tokenizer = checkpoint.load_tokenizer()
    tokenizer.decode([*tokenizer.encode("ab c é", add_special_tokens=True), *range(10)])


def test_every_truncation_is_refused(target):
    model, path, header_size = target
    use(model)
    data = path.read_bytes()
    for length in [*range(0, header_size, 3), *random.Random(0).sample(range(len(data)), 50), len(data) - 1]:
        path.write_bytes(data[:length])
        assert path.name in refusal(open_checkpoint, model)


def test_changed_bytes(target):
    model, path, header_size = target
    data, rng, refused = path.read_bytes(), random.Random(1), 0
    for _ in range(1500):
        damaged = bytearray(data)
        for position in rng.sample(range(header_size), rng.choice([1, 1, 2, 4])):
            damaged[position] = rng.choice([0, 255, rng.randrange(256), damaged[position] ^ 1 << rng.randrange(8)])
        path.write_bytes(damaged)
        try:
            use(model)
        except ModelError as error:
            assert path.name in str(error)
            assert str(error).isprintable()
            refused += 1
    assert 500 < refused < 1500
