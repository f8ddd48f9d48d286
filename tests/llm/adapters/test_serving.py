import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from typer.testing import CliRunner

import stoker
from stoker.cli import app
from stoker.config import Config, resolve
from stoker.errors import RequestError
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.lora import edit_config
from tests.server.harness import HELLO, NAME, serving
from tests.tiny import oracle_logprobs

GREEDY = {"max_tokens": 24, "temperature": 0}


@pytest.fixture(scope="module")
def adapted(tiny):
    with stoker.LLM(tiny.base, lora=tiny.lora, kv_cache_dtype="f32") as llm:
        yield llm


@pytest.fixture(scope="module")
def answers(adapted, tiny):
    texts = {name: adapted.chat(HELLO, adapter=name, **GREEDY).text for name in tiny.oracles}
    assert len(set(texts.values())) == 3
    return texts


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_request_chooses_its_adapter_by_model(adapted, tiny, answers):
    prompt = adapted.tokenize("Once upon a time")
    with serving(adapted) as served, ThreadPoolExecutor(6) as pool:
        client = served.client
        assert [card.id for card in client.models.list()] == [NAME, "wide", "narrow"]
        assert client.models.retrieve("narrow").parent == NAME

        def ask(name):
            model = name or NAME
            scored = client.completions.create(model=model, prompt=prompt, echo=True, logprobs=0, max_tokens=0)
            chunks = list(client.chat.completions.create(model=model, messages=HELLO, stream=True, **GREEDY))
            assert {each.model for each in (scored, *chunks)} == {model}
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answers[name]
            return scored.choices[0].logprobs.token_logprobs[1:]

        for name, scores in zip([*answers] * 2, pool.map(ask, [*answers] * 2), strict=True):
            expected = oracle_logprobs(tiny.oracles[name], prompt)[range(len(prompt) - 1), prompt[1:]]
            assert scores == pytest.approx(expected, abs=1e-4)
        with pytest.raises(openai.NotFoundError, match="narrow"):
            client.chat.completions.create(model="other", messages=HELLO)


def test_python_mixes_adapters_in_one_call(adapted, answers):
    assert [each.text for each in adapted.chat([HELLO] * 3, adapter=[*answers], **GREEDY)] == [*answers.values()]
    for adapter, cause in (("other", "gave 'wide', 'narrow'"), (0, "no adapter 0"), (["wide"] * 2, "a list of 1")):
        with pytest.raises(RequestError, match=cause):
            adapted.generate("a", adapter=adapter)


def test_a_batch_file_chooses_adapters_and_resumes(tiny, answers, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    flags = [f"--lora={name}={path}" for name, path in tiny.lora.items()]
    for names in (["wide", None], ["wide", None, "narrow", "typo"]):
        bodies = {str(name): {"model": name, "messages": HELLO, **GREEDY} for name in names}
        lines = ({"custom_id": key, "url": "/v1/chat/completions", "body": body} for key, body in bodies.items())
        source.write_text("\n".join(map(json.dumps, lines)))
        arguments = ["batch", str(tiny.base), str(source), "-o", str(output), "--kv-cache-dtype=f32", *flags]
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    results = {each["custom_id"]: each for each in map(json.loads, output.read_bytes().splitlines())}
    assert results.pop("typo")["error"]["code"] == "model_not_found"
    texts = {key: each["response"]["body"]["choices"][0]["message"]["content"] for key, each in results.items()}
    assert texts == {str(name): text for name, text in answers.items()}


def test_a_toml_table_names_adapters(tmp_path):
    (tmp_path / "stoker.toml").write_text('model = "m"\nlora = { sql = "runs/lr=1e-4", b = "acme/b@v2" }')
    assert resolve(Config, {}, tmp_path / "stoker.toml").adapters == {"sql": "runs/lr=1e-4", "b": "acme/b@v2"}


def test_the_terminal_chats_with_the_one_adapter(tiny):
    def chat(model, *flags):
        arguments = ["chat", str(model), "--temperature=0", "--max-tokens=20", *flags]
        return CliRunner().invoke(app, arguments, input="Hello\n", catch_exceptions=False).stdout

    assert chat(tiny.base, f"--lora=a={tiny.lora['wide']}") == chat(tiny.lora["wide"]) != chat(tiny.base)


def test_an_adapter_as_the_model_finds_its_base(tiny, folder, answers):
    shutil.copy(tiny.base / "config.json", folder)  # as some trainers do
    with stoker.LLM(folder, lora={"narrow": tiny.lora["narrow"]}, kv_cache_dtype="f32") as llm:
        assert llm.chat(HELLO, **GREEDY).text == answers["wide"]
        assert llm.chat(HELLO, adapter="narrow", **GREEDY).text == answers["narrow"]


def test_adapters_and_their_base_come_from_the_hub(hub, tiny, folder, answers):  # noqa: F811
    hub.publish("acme/base", tiny.base, "v2")
    edit_config(folder, base_model_name_or_path="acme/base", revision="v2")
    (folder / "optimizer.pt").write_text("large")
    hub.publish("acme/wide", folder)
    hub.publish("acme/narrow", tiny.lora["narrow"], "v1")
    for offline in (False, True):
        with stoker.LLM("acme/wide", lora=["n=acme/narrow@v1"], offline=offline, kv_cache_dtype="f32") as llm:
            assert llm.chat(HELLO, **GREEDY).text == answers["wide"]
            assert llm.chat(HELLO, adapter="n", **GREEDY).text == answers["narrow"]
    assert "optimizer.pt" not in hub.downloads


def test_an_adapter_brings_its_own_template_for_tools(tiny, folder):
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].function.description }}?")
    tools = [{"function": {"name": "clock", "description": "The time"}}]
    with stoker.LLM(tiny.base, lora={"a": folder}) as llm:
        assert llm.detokenize(llm.chat(HELLO, adapter="a", tools=tools, max_tokens=0).prompt_token_ids) == "The time?"


def test_an_adapter_brings_its_own_chat_template(tiny, folder, tmp_path):
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    (tmp_path / "forced.jinja").write_text("{{ messages[0].content }}?")

    def prompts(**settings):
        with stoker.LLM(tiny.base, lora={"a": folder}, **settings) as llm:
            results = llm.chat([HELLO] * 2, adapter=[None, "a"], max_tokens=0)
            return [llm.detokenize(each.prompt_token_ids) for each in results]

    assert prompts() == ["<s>user: Hello</s><s>assistant:", "Q: Hello"]
    assert prompts(chat_template=tmp_path / "forced.jinja") == ["Hello?"] * 2
