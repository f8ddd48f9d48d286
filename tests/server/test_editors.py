"""Fill in the middle, and llama-server's routes for text."""

import json

import ollama
import pytest

from stoker.chat.infill import Gap, Infiller, markers_of
from stoker.checkpoint.files import File
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.gguf.tokenizer import load_gguf_tokenizer
from stoker.checkpoint.tokenizer import Tokenizer
from tests.scripted import scripted
from tests.server.harness import LEGACY_ROUTE, NAME, error_of
from tests.support import shared

QWEN = "{{ messages }}<|fim_prefix|><|fim_suffix|><|fim_middle|><|file_sep|><|repo_name|><|endoftext|>"
PREFIX, SUFFIX = "import os\n\n\ndef add(a, b):\n    ret", "\n\nprint(add(1, 2))\n"
PROMPT = f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
REPLY = "urn a + b<|file_sep|>other.py"
# As llama.vim sends it.
VIM = {
    "id_slot": 0,
    "input_prefix": "def add(a, b):\n",
    "input_suffix": SUFFIX,
    "input_extra": [{"text": "X = 1\n", "time": [1, 2], "filename": "a.py"}],
    "prompt": "    ret",
    "n_predict": 128,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_per_second", "truncated", "tokens_cached"],
}


@pytest.fixture(scope="module")
def running():
    with scripted(QWEN, small=True, respond=lambda _: REPLY) as bot, bot.serving() as served:
        yield bot, served


@LEGACY_ROUTE
def test_a_suffix_fills_in_the_middle(running):
    bot, served = running
    (choice,) = served.client.completions.create(model=NAME, prompt=PREFIX, suffix=SUFFIX).choices
    assert (choice.text, choice.finish_reason, bot.prompts[-1]) == ("urn a + b", "stop", PROMPT)
    with ollama.Client(served.url, trust_env=False) as client:
        assert client.generate(NAME, PREFIX, SUFFIX).response == "urn a + b"
    assert bot.prompts[-1] == PROMPT


def test_code_that_spells_a_special_token_stays_text(running):
    bot, served = running
    code = 'END = "<|endoftext|><|fim_middle|>"'
    served.http.post("/infill", json={"input_prefix": code, "input_suffix": code, "prompt": code})
    special = [each for each in bot.requests[-1].prompt if each in bot.tokenizer.special_ids.values()]
    assert bot.tokenizer.decode(special) == "<|fim_prefix|><|fim_suffix|><|fim_middle|>"
    assert bot.prompts[-1].count(code) == 3


def test_one_more_character_reuses_the_cache(running):
    _, served = running
    for typed in ("", "x"):
        usage = served.http.post("/v1/completions", json={"prompt": PREFIX + typed, "suffix": SUFFIX}).json()["usage"]
        answer = served.http.post("/infill", json=VIM | {"prompt": f"    ret{typed}"}).json()
    assert usage["prompt_tokens_details"]["cached_tokens"] == 1 + len(PREFIX)
    assert answer["timings/prompt_n"] == 1


def test_a_recurrent_model_saves_its_state_before_the_line_being_typed(running):
    tokenizer = running[0].tokenizer
    tokens, marks = Infiller(tokenizer, markers_of(tokenizer)).prompt(Gap("a\nb", "c", "def"))
    assert [tokenizer.decode(tokens[mark:]) for mark in marks] == ["b<|fim_suffix|>c<|fim_middle|>def", "def"]


def test_llama_vims_request(running):
    bot, served = running
    bot.say("urn (a +\n        b)\n  print(1)")
    answer = served.http.post("/infill", json=VIM).json()
    assert list(answer) == VIM["response_fields"]
    assert answer["content"] == "urn (a +\n        b)\n  "
    assert bot.prompts[-1] == (
        "<|repo_name|>project\n<|file_sep|>a.py\nX = 1\n<|file_sep|>filename\n"
        f"<|fim_prefix|>def add(a, b):\n<|fim_suffix|>{SUFFIX}<|fim_middle|>    ret"
    )
    assert bot.requests[-1].params.temperature == 0
    warming = VIM | {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "response_fields": [""]}
    assert served.http.post("/infill", json=warming).json() == {}


def test_a_time_limit_ends_a_completion_with_its_line(running):
    bot, served = running
    bot.say("one\ntwo\nthree")
    answer = served.http.post("/completion", json={"prompt": "Go", "t_max_predict_ms": 1e-6}).json()
    assert (answer["content"], answer["stop_type"], answer["has_new_line"]) == ("one\n", "limit", True)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("one two", "eos", "")),
        ({"n_predict": 2}, ("on", "limit", "")),
        ({"stop": [" t"], "n_predict": -1, "temperature": -1}, ("one", "word", " t")),
        ({"grammar": 'root ::= "o"', "n_probs": 1, "logit_bias": [["x", False], [3, 1.5]]}, ("o", "eos", "")),
    ],
)
def test_completion_whole_and_streamed(running, fields, expected):
    bot, served = running
    bot.say("one two", "one two")
    body = {"prompt": ["G", *bot.tokenizer.encode("o", add_special_tokens=False)]} | fields
    whole = served.http.post("/completion", json=body).json()
    lines = served.http.post("/completion", json=body | {"stream": True}).iter_lines()
    *parts, last = (json.loads(line.removeprefix("data: ")) for line in lines if line)
    assert (whole["content"], whole["stop_type"], whole["stopping_word"]) == expected
    assert ("".join(each["content"] for each in parts), last["stop_type"], last["stopping_word"]) == expected
    assert (whole["prompt"], whole["tokens_evaluated"], last["tokens_predicted"]) == ("Go", 2, len(parts))
    assert len(whole.get("completion_probabilities", ())) == fields.get("n_probs", 0)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/completion", {"prompt": ["a", "b"]}, "prompt"),
        ("/completion", {"prompt": "a", "n_predict": -5}, "n_predict"),
        ("/completion", {"prompt": "a", "mirostat": 2}, "mirostat"),
        ("/completion", {"prompt": "a", "n_cmpl": 2}, "n_cmpl"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/v1/completions", {"prompt": [1], "suffix": "a"}, "suffix"),
    ],
)
def test_a_bad_request_names_its_field(running, path, body, param):
    assert error_of(running[1].http.post(path, json=body), 400)["param"] == param


def test_a_model_without_the_tokens_is_refused():
    with scripted("{{ messages }}", small=True) as bot, bot.serving() as served:
        reply = served.http.post("/infill", json={"input_prefix": "a", "input_suffix": "b"})
    assert "cannot fill in the middle" in error_of(reply, 400)["message"]


def test_sentencepiece_puts_no_space_before_a_suffix():
    backend = load_gguf_tokenizer(read_header(File(shared("data/vocab/ggml-vocab-llama-spm.gguf"))).metadata).backend
    backend.add_special_tokens(["<PRE>", "<SUF>", "<MID>"])
    tokenizer = Tokenizer(backend)
    tokens, _ = Infiller(tokenizer, markers_of(tokenizer)).prompt(Gap("a", "b", "c"))
    assert b"".join(map(tokenizer.token_bytes, tokens)) == b"<s><PRE> a<SUF>b<MID>c"
