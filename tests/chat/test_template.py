from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from stoker.chat.reading import read_conversation
from stoker.chat.template import ChatTemplate, read_template
from stoker.checkpoint.folder_tokenizer import load_folder_tokenizer
from stoker.errors import ConfigError, RequestError

SYSTEM = {"role": "system", "content": "Be <brief> & kind."}
USER = {"role": "user", "content": " Héllo, 世界 {{ 1 }}\n"}
ASSISTANT = {"role": "assistant", "content": "Well, "}


@pytest.fixture(
    scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def tokenizers(request):
    from transformers import AutoTokenizer

    folder = snapshot_download(request.param, allow_patterns=["config.json", "*token*.json", "*.jinja"])
    return load_folder_tokenizer(Path(folder)), AutoTokenizer.from_pretrained(folder)


def render(source, messages=(USER,), **options):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(read_conversation(messages, **options))


@pytest.mark.parametrize(
    ("messages", "options", "variables"),
    [
        ([USER], {"add_generation_prompt": True}, {}),
        ([SYSTEM, USER, ASSISTANT, USER], {"add_generation_prompt": True}, {}),
        ([USER, ASSISTANT], {"add_generation_prompt": False}, {}),
        ([USER, ASSISTANT], {"continue_final_message": True}, {}),
        ([USER], {"add_generation_prompt": True}, {"controls": {"length": "short"}, "documents": [{"text": "<é>"}]}),
    ],
)
def test_real_templates_match_transformers(tokenizers, messages, options, variables):
    ours, theirs = tokenizers
    conversation = read_conversation(messages, chat_template_kwargs=variables, **options)
    text = ChatTemplate(ours.chat_template, ours.special_tokens).render(conversation)
    assert text == theirs.apply_chat_template(messages, tokenize=False, **options, **variables)
    ids = theirs.apply_chat_template(messages, return_dict=False, **options, **variables)
    assert ours.encode(text, add_special_tokens=False) == ids


def test_the_dialect():
    source = (
        "{{ bos_token }}{% for m in messages %}\n  {% generation %}{{ {'z': m.role, 'a': '<é>'} | tojson }}"
        "{% endgeneration %}{% break %}{% endfor %}{{ strftime_now('%%') }}"
    )
    assert render(source, [USER, ASSISTANT]) == '<s>{"z": "user", "a": "<é>"}%'


def test_continuing_a_message_that_the_template_trims():
    source = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"
    assert render(source, [ASSISTANT], continue_final_message=True) == "[Well,"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {}, "no chat template"),
        ("{% if %}", {}, "chat template is not valid"),
        ("{{ raise_exception('roles must alternate') }}", {}, "roles must alternate"),
        ("{{ messages[0].content + 1 }}", {}, "cannot render"),
        ("{{ messages.__class__.__mro__ }}", {}, "unsafe"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("nothing", {"continue_final_message": True}, "leaves out the final message"),
        ("{{ messages }}", {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
    ],
)
def test_failures_are_request_errors(source, options, message):
    with pytest.raises(RequestError, match=message):
        render(source, **options)


def test_template_files(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_bytes("{{ messages[0].role }}\r\n:".encode("utf-8-sig"))
    assert render(read_template(path)) == "user\n:"
    path.write_text("\n{% for %}")
    with pytest.raises(ConfigError, match="not a valid chat template: line 2"):
        read_template(path)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ 9 ** (9 ** 9) }}", "stopped after 2 s"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "stopped after 2 s"),
        ("{{ messages[0].role * 10 ** 10 }}", "too much memory"),
        ("{{ messages[0].role * 10 ** 7 }}", "too much text"),
    ],
)
def test_a_template_cannot_hang_or_fill_memory(source, cause):
    with pytest.raises(RequestError, match=cause):
        render(source)
    assert render("{{ messages[0].role }}") == "user"


def test_a_callers_own_objects_reach_the_template():
    assert render("{{ shout('a') if shout }}", chat_template_kwargs={"shout": str.upper}) == "A"
