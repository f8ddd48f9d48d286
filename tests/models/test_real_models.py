"""Real weights, against transformers and llama.cpp. Run with -s to see the figures."""

import subprocess
import sys

import numpy as np
import openai
import pytest
import torch
import transformers

import stoker
from stoker.config import Config
from stoker.tools.bench.quality import measure_quality
from tests.process import serving
from tests.support import GRANITE, ROOT, SMOL, SMOL_360M, llama_cpp, llama_perplexity, shared
from tests.tiny import oracle_logprobs

slow = pytest.mark.slow


def real_text():
    wikitext = ROOT.parent / "shared/data/wikitext-2/wiki.test.raw"
    return (wikitext if wikitext.exists() else ROOT / "docs/architecture.md").read_text("utf-8")[:8000]


@pytest.mark.parametrize("name", [SMOL, pytest.param(SMOL_360M, marks=slow), pytest.param(GRANITE, marks=slow)])
def test_prompt_logprobs_match_transformers(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(real_text()).input_ids[:1024]
    with stoker.LLM(name) as llm:
        ours = [each.logprob for each in llm.generate(tokens, max_tokens=0, prompt_logprobs=0).prompt_logprobs if each]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    errors = np.abs(ours - oracle_logprobs(model, tokens)[np.arange(len(tokens) - 1), tokens[1:]])
    print(f"\n{name}: mean error {errors.mean():.5f}, worst {errors.max():.4f}, over {len(errors)} tokens")
    assert errors.mean() < 0.02


@slow
def test_granite_answers_the_openai_client():
    with serving(GRANITE) as (url, _):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model=GRANITE, messages=messages, temperature=0, max_tokens=20)
    assert "Paris" in reply.choices[0].message.content


@slow
def test_perplexity_matches_llama_cpp(tmp_path):
    text, model = shared("data/wikitext-2/wiki.test.raw"), tmp_path / "dense-Q4_0.gguf"
    write = [sys.executable, shared("tools/bench_models.py"), tmp_path, "dense"]
    subprocess.run([*write, "--quantize", llama_cpp("llama-quantize")], check=True, capture_output=True)
    ours = measure_quality(Config(model=str(model)), text, against=None, context=512, chunks=4).perplexity.value
    assert ours == pytest.approx(llama_perplexity(model, text, chunks=4), rel=0.01)
    for file in tmp_path.glob("*.gguf"):
        file.unlink()
