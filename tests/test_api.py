import dataclasses
import gc
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

import stoker
from stoker.chat.reading import read_conversation
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.tokenizer import Tokenizer
from tests.server.harness import HELLO, WatchedEngine

PROMPTS = ["The capital of France is", "1, 2, 3,"]
GREEDY = stoker.SamplingParams(temperature=0, max_tokens=4)


@pytest.fixture
def engine(llm, monkeypatch):
    watched = WatchedEngine(llm._model.engine)
    monkeypatch.setattr(llm, "_model", dataclasses.replace(llm._model, engine=watched))
    return watched


def test_one_prompt_or_a_list_as_text_or_ids(llm):
    alone = [llm.generate(prompt, GREEDY).text for prompt in PROMPTS]
    ids = [llm.tokenize(prompt) for prompt in PROMPTS]
    assert alone[1].startswith(" 4,")
    assert [each.text for each in llm.generate(PROMPTS, GREEDY)] == alone
    assert [each.text for each in llm.generate(ids, GREEDY)] == alone
    assert llm.generate(np.array(ids[0]), GREEDY).text == alone[0]
    assert llm.generate([]) == llm.chat([]) == list(llm.generate([], stream=True)) == []


def test_parameters_for_each_prompt_with_keywords_on_top(llm):
    params = [stoker.SamplingParams(max_tokens=1), stoker.SamplingParams(max_tokens=2, n=2)]
    results = llm.generate(PROMPTS, params, ignore_eos=True, logprobs=0)
    assert [[len(choice.logprobs) for choice in each.choices] for each in results] == [[1], [2, 2]]


def test_chat_with_one_conversation_or_a_list(llm):
    other = [{"role": "user", "content": "Name a colour."}]
    results = llm.chat([HELLO, other], GREEDY)
    assert [each.text for each in results] == [llm.chat(HELLO, GREEDY).text, llm.chat(other, GREEDY).text]
    assert llm.detokenize(results[0].prompt_token_ids).endswith("Hello<|im_end|>\n<|im_start|>assistant\n")


def test_a_stream_equals_the_whole(llm):
    options = {"n": 2, "seed": 5, "temperature": 1.2, "max_tokens": 6, "stop": ","}
    texts = [["", ""], ["", ""]]
    for delta in llm.generate(PROMPTS, stream=True, **options):
        texts[delta.prompt_index][delta.choice_index] += delta.text
    assert texts == [[choice.text for choice in each.choices] for each in llm.generate(PROMPTS, **options)]


def test_closing_a_stream_aborts(llm, engine):
    stream = llm.chat(HELLO, stream=True, ignore_eos=True)
    next(stream)
    stream.close()
    assert engine.aborted.get_nowait() == engine.submitted.get_nowait()[0].id


def test_ctrl_c_aborts(llm, engine, monkeypatch):
    class Interrupted(threading.Event):
        def wait(self):
            raise KeyboardInterrupt

    monkeypatch.setattr("stoker.llm.job.threading", SimpleNamespace(Event=Interrupted))
    with pytest.raises(KeyboardInterrupt):
        llm.generate("One", ignore_eos=True, max_tokens=1000)
    assert engine.aborted.get_nowait() == engine.submitted.get_nowait()[0].id


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        (["fine", ""], {}, "prompt"),
        (None, {}, "prompt"),
        ([1, "a"], {}, "prompt"),
        ("a", {"temprature": 1}, "temprature"),
        ("a", {"top_p": 7, "stream": True}, "top_p"),
        (PROMPTS, {"params": [GREEDY]}, "params"),
    ],
)
def test_bad_input_raises_before_anything_runs(llm, engine, prompt, options, param):
    with pytest.raises(stoker.RequestError) as caught:
        llm.generate(prompt, **options)
    assert caught.value.param == param
    assert engine.submitted.empty()


def test_a_prompt_has_one_bos(llm):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"<s>": 0, "a": 1}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>"}
    template = ChatTemplate("{{ bos_token }}{{ messages[0].content }}", special)
    model = dataclasses.replace(llm._model, tokenizer=Tokenizer(backend, special_tokens=special), template=template)
    conversation = read_conversation([{"role": "user", "content": "a"}])
    assert (
        model.text_prompt("a")
        == model.text_prompt("<s>a")
        == model.chat_request(conversation, stoker.SamplingParams()).prompt
        == [0, 1]
    )


def test_own_template_and_closing(llm, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("Q: {{ messages[0].content }}")
    with stoker.LLM(llm._model.name, chat_template=template, max_model_len=64, kv_cache_memory="64MiB") as own:
        assert own.max_model_len == 64
        assert own.detokenize(own.chat(HELLO, max_tokens=0).prompt_token_ids) == "Q: Hello"
        stream = own.generate("One", stream=True)
    with pytest.raises(stoker.EngineError):
        next(stream)


def test_closing_frees_the_weights_without_a_collection(llm):
    own = stoker.LLM(llm._model.name, max_model_len=64, kv_cache_memory="64MiB")
    own.generate("One", max_tokens=1)
    runner = weakref.ref(own._model.engine.runner)
    gc.disable()
    try:
        own.close()
        assert runner() is None
    finally:
        gc.enable()


def test_public_names_resolve_and_load_lazily():
    assert all(getattr(stoker, name).__name__ == name for name in stoker.__all__)
    code = "import sys, stoker.cli; print(*{'numpy', 'starlette', 'jinja2', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
