"""Command lines written for other engines, really served."""

import shlex
from contextlib import contextmanager

import openai
import pytest

from tests.process import serving
from tests.tiny import save_tiny

FREETOKEN = (
    '--host=127.0.0.1 --cors "*" --memory-ratio 0.87 --moe-strategy hybrid --moe-cpu-layers auto '
    "--max-running-requests 1 --kv-reserve-tokens 65536 --max-seq-len-override 65536"
)
VLLM = (
    "--dtype half --seed 7 --gpu-memory-utilization 0.9 --max-num-batched-tokens 64 --max-logprobs 3 "
    "--enable-prefix-caching"
)
PROMPT = "A prompt that is long enough to fill a page of the cache, and most of another."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    save_tiny(folder, "granitemoe", num_local_experts=4, num_experts_per_tok=2, max_position_embeddings=131072)
    return str(folder)


@contextmanager
def completing(model, flags):
    with serving(f"--model={model}", "--device=cpu", *shlex.split(flags)) as (url, _):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        yield lambda **options: client.completions.create(model=model, prompt=PROMPT, max_tokens=12, **options)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_freetokens_line_serves_with_one_notice(model, capfd):
    with completing(model, FREETOKEN) as complete:
        assert complete().usage.completion_tokens > 0
    lines = capfd.readouterr().err.splitlines()
    [notice] = [line for line in lines if line.startswith("warning")]
    assert all(flag in notice for flag in ("--memory-ratio", "--moe-strategy", "--moe-cpu-layers"))
    assert "Context  65536 tokens, as set" in lines


def test_vllms_flags_and_mistral_rss(model):
    with completing(model, VLLM) as complete:
        replies = [complete(temperature=1.0, logprobs=3) for _ in range(2)]
        with pytest.raises(openai.BadRequestError):
            complete(logprobs=4)
    with completing(model, "--dtype float --seed 7 --prefix-cache-n 0") as complete:
        again = [complete(temperature=1.0) for _ in range(2)]
    assert cached(replies[1]) > 0 == cached(again[1])
    texts = [reply.choices[0].text for reply in replies]
    assert texts[0] != texts[1]
    assert [reply.choices[0].text for reply in again] == texts
