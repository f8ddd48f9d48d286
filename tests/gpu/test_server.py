"""A real server on the device, under more load than its cache holds."""

import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tokenizers

from tests.models.families import SMALL
from tests.process import serving
from tests.tiny import VOCAB, oracle_logprobs, random_tokens, save_tiny


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "mixtral"])
def test_every_reply_under_load_has_transformers_logprobs(device, tmp_path, family):
    model, clients = save_tiny(tmp_path, family, **SMALL[family]), 8 if device == "cpu" else 64
    numerals = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġ{token}": token for token in range(VOCAB)}, []))
    numerals.decoder = tokenizers.decoders.ByteLevel()
    numerals.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").unlink()
    flags = f"--device {device} --backend torch --dtype float32 --kv-cache-dtype f32 --max-model-len 512"

    def ask(seed):
        rng = random.Random(seed)
        prompt = random_tokens(rng.choice([1, 70])) + random_tokens(rng.randint(1, 200), seed)
        body = {"model": str(tmp_path), "prompt": prompt, "max_tokens": rng.randint(1, 40), "seed": seed}
        body |= {"logprobs": 0, "ignore_eos": True}
        body |= rng.choice([{}, {"temperature": 0}, {"top_p": 0.9, "presence_penalty": 1.5}, {"top_k": 5, "n": 2}])
        if seed % 7 == 0:  # a client that leaves
            with httpx.stream("POST", f"{url}/v1/completions", json=body | {"stream": True}, timeout=120) as stream:
                next(stream.iter_lines())
        return prompt, httpx.post(f"{url}/v1/completions", json=body, timeout=120).raise_for_status().json()

    with (
        serving(tmp_path, *flags.split(), "--kv-cache-memory", "8MiB") as (url, _),
        ThreadPoolExecutor(clients) as pool,
    ):
        answers = list(pool.map(ask, range(3 * clients)))
    for prompt, answer in answers:
        for scores in (choice["logprobs"] for choice in answer["choices"]):
            reply = [*map(int, scores["tokens"])]
            expected = oracle_logprobs(model, prompt + reply)[np.arange(len(reply)) + len(prompt) - 1, reply]
            np.testing.assert_allclose(scores["token_logprobs"], expected, atol=1e-4)
