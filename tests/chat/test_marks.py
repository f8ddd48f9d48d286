"""A recurrent model resumes a chat from state saved at the right places."""

from contextlib import ExitStack

import pytest
import tokenizers

import stoker
from stoker.chat.marks import find_marks
from stoker.chat.reading import read_conversation
from stoker.chat.template import ChatTemplate
from stoker.engine.cache.prefix_tree import common_length
from tests.models.families import SMALL
from tests.server.harness import NAME, serving
from tests.support import shared
from tests.tiny import save_tiny

# An assistant's turn opens with a note which, like its thoughts, is gone once the turn is history.
FORGETFUL = """{% for m in messages %}<s>{{ m.role }}
{{ m.content.split("</think>")[-1] | trim }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant
{{ "(thinking aloud) " if enable_thinking else "(answering at once) " }}{% endif %}"""
# The system prompt moves to whichever user message is last.
ROVING = """{% for m in messages[1:] %}[{{ m.role }}] {% if loop.last %}{{ messages[0].content }}
{% endif %}{{ m.content }}{% endfor %}[assistant]"""
SYSTEM = {"role": "system", "content": "You are a terse assistant who knows about stoves. " * 3}
QUESTIONS = ["How hot should a flue run, and why does it matter?", "And with wet wood?", "What about coal?"]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_tiny(folder, "qwen3_5_text", **SMALL["qwen3_5_text"])
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>", "</think>"])
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(params=["forgetful", "Qwen3.5-4B"])
def servers(request, hybrid, tmp_path):
    """One with a prefix cache, and one without."""
    if request.param == "forgetful":
        (template := tmp_path / "template.jinja").write_text(FORGETFUL)
    else:
        template = shared(f"data/templates/{request.param}.jinja")
    with ExitStack() as stack:
        models = [stoker.LLM(hybrid, chat_template=template, prefix_cache=reuse) for reuse in (True, False)]
        yield [stack.enter_context(serving(stack.enter_context(llm))) for llm in models]


@pytest.mark.parametrize("thinking", [True, False])
def test_a_turn_computes_only_the_last_reply_and_what_is_new(servers, thinking):
    extra = {"chat_template_kwargs": {"enable_thinking": thinking}}

    def ask(messages):
        """The reply, and the text of the prompt that did not come from the cache."""
        options = {"max_tokens": 20, "seed": 1, "logprobs": True, "top_logprobs": 5, "extra_body": extra}
        warm, cold = (each.client.chat.completions.create(model=NAME, messages=messages, **options) for each in servers)
        assert warm.choices == cold.choices
        assert cold.usage.prompt_tokens_details.cached_tokens == 0
        http, cached = servers[0].http, warm.usage.prompt_tokens_details.cached_tokens
        tokens = http.post("/tokenize", json={"messages": messages, **extra}).json()["tokens"]
        print(f"{len(messages)} messages: {cached} of {len(tokens)} tokens cached")
        message = warm.choices[0].message  # a random model never ends its thoughts, so they stand for its answer
        computed = http.post("/detokenize", json={"tokens": tokens[cached:]}).json()["prompt"]
        return message.content or message.reasoning_content, computed

    messages = [SYSTEM, user(QUESTIONS[0])]
    reply, _ = ask(messages)
    for question in QUESTIONS[1:]:
        previous = reply.split("</think>")[-1].strip()
        assert previous
        messages += [assistant(reply), user(question)]
        reply, computed = ask(messages)
        assert computed.startswith(previous)
        assert computed.count("assistant") == 1

    # No prompt has diverged at these points before, so only marks can have saved the state there.
    assert ask([*messages[:-1], user("Peat, then?")])[1].startswith("Peat, then?")
    assert ask([SYSTEM, user("Name a stove.")])[1].startswith("Name a stove.")


def test_only_a_recurrent_model_with_a_cache_is_marked(hybrid, llm):
    conversation = read_conversation([SYSTEM, user("Hello")])
    with stoker.LLM(hybrid) as reusing, stoker.LLM(hybrid, prefix_cache=False) as cold:
        assert [
            bool(each._model.chat_request(conversation, stoker.SamplingParams()).marks) for each in (reusing, cold, llm)
        ] == [1, 0, 0]


def marks_and_tokens(source, messages, tokenize):
    template, conversation = ChatTemplate(source, {}), read_conversation(messages)
    text = template.render(conversation)
    return find_marks(template, conversation, text, tokens := tokenize(text), tokenize), tokens


@pytest.mark.parametrize("source", [FORGETFUL, ROVING])
@pytest.mark.parametrize("turns", [1, 200])
def test_marks_are_where_real_successors_diverge_under_a_real_tokenizer(llm, source, turns):
    messages = [SYSTEM, *[user("A café in Zürich? 🙂"), assistant("Yes, by the lake.")] * turns, user("And tea?")]
    marks, tokens = marks_and_tokens(source, messages, llm.tokenize)
    successors = [SYSTEM, user("Hello")], [*messages[:-1], user("Coffee?")], [*messages, assistant("No."), user("Why?")]
    others = (marks_and_tokens(source, each, llm.tokenize)[1] for each in successors)
    assert marks == sorted({common_length(tokens, other) for other in others})


def test_marking_a_long_chat_takes_three_renders_and_tokenises_little(monkeypatch):
    template, renders, lengths = ChatTemplate(FORGETFUL, {}), [], []
    conversation = read_conversation([SYSTEM, *[user("Is it so?"), assistant("It is so.")] * 1000, user("Well?")])
    text, render = template.render(conversation), template.render
    monkeypatch.setattr(template, "render", lambda each: renders.append(each) or render(each))
    marks = find_marks(template, conversation, text, text.encode(), lambda s: lengths.append(len(s)) or [*s.encode()])
    assert len(marks) == len(renders) == 3
    assert sum(lengths) < len(text) / 20


def test_a_template_may_refuse_a_successor():
    source = "{% if messages | length > 2 %}{{ raise_exception('one turn only') }}{% endif %}" + FORGETFUL
    marks, tokens = marks_and_tokens(source, [SYSTEM, user("Hello")], lambda text: [*text.encode()])
    assert [bytes(tokens[mark:][:5]) for mark in marks] == [b"Hello"]
