"""Command lines written for other engines, really served."""

import re
import shlex
import subprocess
from contextlib import contextmanager

import openai
import pytest
import typer
from typer.testing import CliRunner

from stoker.cli import app
from stoker.cli.other_engines import _ADVICE, advice
from stoker.config import ServerConfig
from tests.process import serving
from tests.support import llama_cpp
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


@pytest.fixture
def serve(monkeypatch):
    """Gives the config that a command line would serve, or else what it printed."""
    configs = []
    monkeypatch.setattr("stoker.server.startup.serve", lambda config, **_: configs.append(config))

    def parse(line):
        output = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False).output
        return configs.pop() if configs else output

    return parse


def own_flags():
    parameters = typer.main.get_command(app).commands["serve"].params
    return {"-h", "--help", *(flag for each in parameters for flag in (*each.opts, *each.secondary_opts))}


def test_flags_that_are_taken_as_they_are(serve, caplog):
    caplog.set_level("INFO", "stoker")
    expected = ServerConfig(model="a/b", max_model_len=4096)
    assert serve("-m a/b --ctx-size 4096 --jinja") == serve("-hf a/b -c 4096") == expected
    assert serve("--enable-auto-tool-choice --tool-call-parser hermes a/b --max-model-len=4096") == expected
    assert "--enable-auto-tool-choice, --tool-call-parser: not needed, since tool calls" in caplog.text
    assert serve("-m a/b -c 0") == serve("a/b --max-model-len=auto") == ServerConfig(model="a/b")
    assert serve("a/b --system-prompt -ngl").system_prompt == "-ngl"


def test_every_other_flag_is_answered_at_once(serve):
    *_, ngl, draft, top_k, length, eager = serve(
        "-m a -ngl 99 -md b --top-k 3 --max_model_len=9 --enforce-eager"
    ).splitlines()
    assert ("--device-map" in ngl, "-md: use --draft" in draft, "--sampling top_k=" in top_k) == (True, True, True)
    assert (length, eager) == ("  --max_model_len: use --max-model-len", "  --enforce-eager: use --no-cuda-graphs")
    assert "--log-format" in serve("a --log-formt json").partition("No such option")[2]


def test_advice_names_only_flags_that_exist():
    named = {flag for text in _ADVICE.values() for flag in re.findall(r"(?<!stoker )--[\w-]+", text)}
    assert named - own_flags() == set()


def test_the_first_model_may_be_named_too(serve, tmp_path):
    (odd := tmp_path / "lr=0.1").mkdir()
    assert [(each.name, each.model) for each in serve("a=x b=y").each_model()] == [("a", "x"), ("b", "y")]
    for whole in (str(odd), f"{odd}:Q4_0", "https://hf.co/a/b?show_file_info=c.gguf"):
        assert [(each.name, each.model) for each in serve(shlex.quote(whole)).each_model()] == [(whole, whole)]


@pytest.mark.slow
def test_each_flag_of_the_real_llama_server_is_taken_or_answered():
    text = subprocess.run([llama_cpp("llama-server"), "--help"], capture_output=True, text=True, check=True).stdout
    flags = {flag for line in re.findall(r"(?m)^(?:--?\w[\w.-]*,? *)+", text) for flag in re.findall(r"[\w.-]+", line)}
    assert len(flags) > 300
    assert [flag for flag in flags - own_flags() if not advice(flag)] == []
