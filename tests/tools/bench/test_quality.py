import json
import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from typer.testing import CliRunner

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.cli import app
from stoker.config import Config
from stoker.errors import ConfigError, ModelError
from stoker.tools.bench.quality import measure_quality
from stoker.tools.corpus import read_chunks
from tests.checkpoint.builders import byte_level_backend
from tests.tiny import oracle_logprobs, save_tiny

TEXT = "".join(f"Line {number} says that {number} × {number} is {number**2}.\n" for number in range(8))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    base, model = save_tiny(folder / "base"), save_tiny(folder / "model")
    with torch.no_grad():
        model.lm_head.weight += 0.02 * torch.randn(model.lm_head.weight.shape)
    model.save_pretrained(folder / "model")
    (folder / "text").write_text(TEXT)
    return folder, model, base


def measure(folder, text="text", against=None, context=64, chunks=3, **settings):
    config = Config(model=str(folder / "model"), kv_cache_dtype="f32", threads=1, **settings)
    return measure_quality(config, folder / text, against=against and str(against), context=context, chunks=chunks)


@pytest.mark.parametrize("step", [512, 20])
def test_figures_match_those_from_transformers(pair, step):
    folder, model, base = pair
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(folder / "model").encode(TEXT)[:192]).reshape(3, 64)
    ours, theirs = (np.concatenate([oracle_logprobs(m, run)[32:63] for run in tokens.tolist()]) for m in (model, base))
    losses = -ours[np.arange(93), tokens[:, 33:].ravel()]
    divergences = (np.exp(theirs) * (theirs - ours)).sum(1)

    result = measure(folder, against=folder / "base", max_num_batched_tokens=step)
    assert (result.chunks, result.scored_tokens) == (3, 93)
    assert result.perplexity.value == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    assert result.perplexity_ratio.value == pytest.approx(result.perplexity.value / result.base_perplexity.value)
    assert result.kl_divergence.value == pytest.approx(divergences.mean(), rel=1e-3)
    assert result.kl_divergence.standard_error == pytest.approx(divergences.std(ddof=1) / 93**0.5, rel=1e-3)
    assert result.top_token_agreement.value == np.mean(ours.argmax(1) == theirs.argmax(1)) < 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_encoding_of_the_text_does_not_matter(pair, encoding):
    (pair[0] / encoding).write_text(TEXT, encoding, newline="\r\n")
    assert measure(pair[0], encoding) == measure(pair[0])


def test_each_chunk_starts_with_bos_if_prompts_do(pair):
    backend = byte_level_backend()
    plain = [token for chunk in read_chunks(pair[0] / "text", Tokenizer(backend), 8, None) for token in chunk]
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    assert read_chunks(pair[0] / "text", Tokenizer(backend), 8, 2) == [[256, *plain[:7]], [256, *plain[8:15]]]


def test_short_text_and_long_context_are_refused(pair):
    with pytest.raises(ConfigError, match=r"has \d+ tokens, and one chunk needs 512"):
        measure(pair[0], context=512)
    with pytest.raises(ConfigError, match="own is 2048 tokens"):
        measure(pair[0], context=4096)


def test_another_vocabulary_is_refused(pair, tmp_path):
    save_tiny(tmp_path, vocab_size=320)
    with pytest.raises(ModelError, match="different vocabularies, of 300 and 320"):
        measure(pair[0], against=tmp_path)
    save_tiny(tmp_path)
    file = tmp_path / "tokenizer.json"
    spec = json.loads(file.read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(spec))
    with pytest.raises(ModelError, match="b'a' in one and b'b' in the other"):
        measure(pair[0], against=tmp_path)


def test_the_command_prints_a_table_or_json(pair):
    model = str(pair[0] / "model")
    command = ["bench", "quality", model, "--text", str(pair[0] / "text"), "--context", "64", "--threads", "1"]
    alone = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert alone["kl_divergence"] is None
    table = CliRunner().invoke(app, [*command, "--against", model]).stdout
    assert f"{alone['perplexity']['value']:.4f} ±" in table
    assert re.search(r"KL divergence +0\.000000 .*\nTop-token agreement +100\.00%", table)
